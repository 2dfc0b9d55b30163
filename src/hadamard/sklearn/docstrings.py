"""The docstring entries that `NetworkClassifier` and `NetworkRegressor` share."""

import inspect

_COMMON_PARAMETERS = """\
hidden_layer_sizes : int, sequence of int or "auto", default="auto"
    The width of each hidden layer. `"auto"` is (64, 64) for each member of an ensemble and for
    over 10,000 inputs, and otherwise (128, 64).
activation : str or Activation, default="relu"
    The activation of the hidden layers: any that `Network` accepts, including a user-defined
    one, or `"logistic"` for the sigmoid.
solver : {"adam", "sgd", "rmsprop", "lbfgs"}, default="adam"
    The optimizer. `"adam"` is `AdamW`, with `weight_decay`. `"lbfgs"` uses all rows in each
    iteration, ignores the batch size, the learning rate and `early_stopping`, and has no
    `partial_fit`.
alpha : float, default=0.0
    The L2 penalty, divided by the batch size as in scikit-learn's MLP. It is added to `l2`.
batch_size : int or "auto", default="auto"
    The mini-batch size. `"auto"` grows with the row count, from 32 to 512.
learning_rate : {"auto", "cosine", "constant", "invscaling", "adaptive"}, default="auto"
    The learning rate schedule. `"auto"` is a constant rate with weight averaging for Adam,
    `"constant"` for SGD and `"cosine"` for RMSProp. `"cosine"` decays to zero over each `fit`.
    `"invscaling"` divides the rate by `(t_ + 1) ** power_t`. `"adaptive"` divides it by 5
    whenever `tol` would stop training, down to 1e-6. Adam treats the last two as `"auto"`.
learning_rate_init : float, default=0.006
    The initial learning rate.
power_t : float, default=0.5
    The exponent for `learning_rate="invscaling"`.
max_iter : int or "auto", default="auto"
    An upper bound on the epochs of each `fit`. If an integer ends training before a stopping
    criterion does, there is a `ConvergenceWarning`. `"auto"` is 5 to 150, depending on the row
    count, and 200 for `solver="lbfgs"`.
shuffle : bool, default=True
    Whether to shuffle the rows in each epoch.
random_state : int, RandomState or None, default=None
    Seeds the weight initialization, the shuffling, dropout and the validation split.
tol : float or None, default=None
    Stops training when the loss has not decreased by `tol` in `n_iter_no_change` epochs. It
    tests the validation loss if there is one. For `solver="lbfgs"`, it bounds the gradient's
    components. `None` is 0 with early stopping, disables the test under weight averaging and
    the cosine schedule, and is otherwise 1e-4.
verbose : bool or int, default=False
    Whether to print the loss of each epoch.
warm_start : bool, default=False
    Whether `fit` resumes from the current weights and optimizer state. A cosine schedule
    restarts.
momentum : float, default=0.9
    The momentum for `solver="sgd"`.
nesterovs_momentum : bool, default=True
    Whether `solver="sgd"` uses Nesterov momentum.
early_stopping : bool or "auto", default="auto"
    Whether to stop when the weighted validation loss stops decreasing, and restore the weights
    of the best epoch. `"auto"` enables it when `fit` receives `X_val`.
validation_fraction : float, default=0.1
    The fraction of the rows that early stopping holds out when there is no `X_val`.
beta_1 : float, default=0.9
    The decay rate of the first moment for `solver="adam"`.
beta_2 : float, default=0.999
    The decay rate of the second moment for `solver="adam"`.
epsilon : float, default=1e-8
    The term added to the denominator for `solver="adam"` and `solver="rmsprop"`.
n_iter_no_change : int or inf, default=10
    The number of epochs without improvement after which `early_stopping` or `tol` stops.
    `np.inf` makes `fit` run all `max_iter` epochs.
max_fun : int, default=15000
    For `solver="lbfgs"`, no iteration starts after this many evaluations of the loss.
n_estimators : int or "auto", default="auto"
    The number of networks in the ensemble. `"auto"` is 8 if `hidden_layer_sizes` is `"auto"`
    and weights are averaged, and otherwise 1.
prepare : bool, default=True
    Whether to preprocess a dense `X` with `TablePreparation`, and to scale regression targets.
dropout : float or "auto", default="auto"
    The dropout probability after each hidden layer. `"auto"` is 0 under weight averaging and
    for SGD and L-BFGS, and otherwise 0.1.
weight_decay : float or "auto", default="auto"
    The decoupled weight decay for `solver="adam"`. `"auto"` is larger for fewer rows. It is
    0.01 in `partial_fit`.
l1 : float, default=0.0
    The L1 penalty, as for `Network`.
l2 : float, default=0.0
    The L2 penalty, as for `Network`. Unlike `alpha`, it is not divided by the batch size.
batch_norm : bool, default=False
    Whether the hidden layers have batch normalization, as for `Network`.
residual : bool, default=False
    Whether the hidden layers have skip connections, as for `Network`.
clip_norm : float or None, default=None
    The maximum gradient norm, as for `Network.fit`.
backend : str, default="numpy"
    The name of a backend, such as `"cupy"` for a GPU. It cannot be an array namespace, because
    scikit-learn cannot clone a module.
dtype : str or dtype, default="float32"
    The floating-point type of the features and the network.
precision : {"full", "fast"}, default="full"
    Whether large matrix products may round their operands, as for `Network`.
threads : int or None, default=None
    The number of CPU threads, as for `Network`.
jit : bool, default=True
    Whether to compile fused kernels, as for `Network`."""

_COMMON_ATTRIBUTES = """\
network_ : Network
    One network that computes the whole ensemble, from `preparation_.transform(X)`. Each hidden
    layer concatenates that layer of every member. It does not extrapolate.
preparation_ : TablePreparation or None
    The fitted preprocessing, or `None` with `prepare=False` or a sparse `X`. Its
    `ignored_columns_` lists the dropped columns.
loss_curve_ : list of float
    The training loss of each epoch, averaged over the members that trained in it.
loss_ : float
    The training loss of the last epoch.
best_loss_ : float or None
    The lowest training loss, or `None` after early stopping.
n_iter_ : int
    The number of epochs of the last `fit` or `partial_fit`.
t_ : int
    The number of training rows, summed over all epochs so far.
validation_loss_curve_ : list of float
    The validation loss of each epoch. It is empty without a validation set.
validation_scores_ : list of float or None
    The accuracy or R² on the validation set after each epoch, or `None` without one.
best_validation_score_ : float or None
    The highest of `validation_scores_`. Early stopping selects by loss, not by score.
best_iter_ : int or None
    The index of the epoch that early stopping restored, or `None` without early stopping.
coefs_ : list of ndarray
    The weights of each layer, of shape `(inputs, outputs)`. `coefs_[i] = array` sets a layer.
    The arrays themselves are read-only.
intercepts_ : list of ndarray
    The biases, assignable like `coefs_`. A layer before batch normalization has none.
n_layers_ : int
    The number of layers, including the input and the output.
n_outputs_ : int
    The number of outputs of `network_`.
out_activation_ : str
    The output activation: `"identity"`, `"exp"`, `"softmax"` or `"logistic"`.
n_features_in_ : int
    The number of columns of `X` in training.
feature_names_in_ : ndarray of str
    The column names of `X` in training. Defined only if they are all strings."""


def insert_common_docs[T: type](estimator_class: T) -> T:
    """Replace `{common_parameters}` and `{common_attributes}` in the class's docstring."""
    docstring = inspect.cleandoc(estimator_class.__doc__ or "")
    docstring = docstring.replace("{common_parameters}", _COMMON_PARAMETERS)
    estimator_class.__doc__ = docstring.replace("{common_attributes}", _COMMON_ATTRIBUTES)
    return estimator_class
