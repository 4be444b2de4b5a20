import gc
import signal

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("quick")


def pytest_sessionstart(session):
    if session.config.pluginmanager.has_plugin("dsession"):
        return  # xdist's controller runs no test, and its workers would wait for it to import TensorFlow.
    import tensorflow as tf

    # Devices for the tests of replicas. All other tests use the first.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
    )


def pytest_collection_finish():
    gc.freeze()  # What was imported stays to the end, so no collection needs to scan it.


def pytest_runtest_setup(item):
    import tensorflow as tf

    if item.get_closest_marker("gpu") and not tf.config.list_physical_devices("GPU"):
        pytest.skip("no GPU")


def pytest_runtest_teardown():
    gc.freeze()  # Freeing the graphs of hundreds of tests stalls for a minute, and they are small.


@pytest.fixture(autouse=True)
def _optimize_graphs_where_they_are_the_subject(request):
    """Elsewhere that would only add a fifth to the time."""
    import tensorflow as tf

    wanted = request.path.parent.name in ("engine", "parity", "compat")
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not wanted})


@pytest.fixture(autouse=True)
def _work_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A shell starts a background job with SIGINT ignored, and child processes would inherit that."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)
