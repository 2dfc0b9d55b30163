"""Plots of `History` and `Report`, and a report's text and HTML representations."""

import io
import sys

import numpy as np
import pytest

import hadamard as hd
from hadamard.diagnosis import Finding, LayerStatistics, Report


@pytest.fixture
def pyplot():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    yield pyplot
    pyplot.close("all")


def render_axes(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return figure.axes


def test_report_plots_learning_speeds_on_log_scale(pyplot, create_classifier, blobs):
    report = create_classifier([12, *[8] * 6, 4], activation="sigmoid").diagnose(*blobs)
    speed_axes, *_ = render_axes(report.plot())
    assert speed_axes.get_yscale() == "log"
    assert list(speed_axes.lines[0].get_ydata()) == [
        layer.learning_speed for layer in report.layers
    ]


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf])
def test_zero_and_non_finite_values_plot_without_warning(pyplot, value):
    report = Report([LayerStatistics("dense1", value, value, 0, 1)], [], 0, 1)
    assert len(render_axes(report.plot())) == 4


def test_history_plots_only_recorded_series(pyplot, create_classifier, blobs):
    assert len(render_axes(hd.History().plot())) == 1
    history = create_classifier([12, 8, 4]).fit(*blobs, epochs=3, validation=0.2, monitor=True)
    loss_axes, speed_axes, _ = render_axes(history.plot())
    assert [list(line.get_ydata()) for line in loss_axes.lines] == [
        history.loss,
        history.validation_loss,
    ]
    assert (len(speed_axes.lines), speed_axes.get_yscale()) == (2, "log")


def test_missing_matplotlib_error_contains_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"pip install \"\.\[plot\]\""):
        hd.History().plot()


def test_report_html_is_table_with_escaped_text():
    finding = Finding("dead", "dense1", "<script>", 'Use `init="<he>"`.')
    html = Report([LayerStatistics("dense1", 2, 1, 0, 0.5)], [finding], 0, 1)._repr_html_()
    assert "<td>dense1</td><td>2.00e+00</td><td>1.00e+00</td><td>0%</td><td>50%</td>" in html
    assert "<script>" not in html
    assert '<code>init="&lt;he&gt;"</code>' in html


def test_report_text_does_not_wrap_inside_code_snippet():
    code_snippet = "`" + ", ".join(["argument=1"] * 12) + "`"
    assert code_snippet in str(
        Report([], [Finding("dead", None, "Dead.", f"Use {code_snippet}.")], 0, 1)
    )
