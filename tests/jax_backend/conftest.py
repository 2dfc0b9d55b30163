import pytest


@pytest.fixture
def compilations():
    """A list to which the function name of each XLA compilation is appended."""
    monitoring = pytest.importorskip("jax.monitoring")
    function_names = []

    def record_compilation(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            function_names.append(details.get("fun_name"))

    monitoring.register_event_duration_secs_listener(record_compilation)
    yield function_names
    monitoring.unregister_event_duration_listener(record_compilation)
