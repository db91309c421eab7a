"""What needs no Horovod: `run`, the rendezvous, and the messages when it is absent or broken."""

import http.client
import importlib.util
import subprocess
import sys

import pytest

import horovod_spark_ext
from horovod_spark_ext import install_horovod
from horovod_spark_ext.launch.rendezvous import KeyValueServer, horovod_ranks
from tests.contract.frameworks import Torch
from tests.engines import programs

COMMAND = r"python -m horovod_spark_ext\.install_horovod"


def test_run_returns_results_by_rank_and_torch_finds_its_peers(spark):
    results = horovod_spark_ext.run(programs.sum_on_torch, (10,), {"scale": 2}, 2, env={"GIVEN": "yes"})
    assert results == [(0, 42, "yes"), (1, 42, "yes")]


def test_local_and_cross_ranks_follow_the_hosts():
    hosts = ["a", "b", "b", "a", "c", "a"]
    found = [tuple(horovod_ranks(hosts, rank).values())[2:] for rank in range(6)]
    assert found == [(0, 3, 0, 3), (0, 2, 1, 3), (1, 2, 1, 2), (1, 3, 0, 2), (0, 1, 2, 3), (2, 3, 0, 1)]


def test_the_rendezvous_keeps_bytes_and_refuses_large_ones():
    with KeyValueServer("127.0.0.1") as server:

        def ask(method, path, body=None, **headers):
            connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
            connection.request(method, path, body, headers)
            with connection.getresponse() as response:
                return response.status, response.read()

        assert ask("GET", "/group/0") == (404, b"")
        assert ask("PUT", "/group/0", b"\x80\0bytes") == ask("PUT", "/other/0", b"kept") == (200, b"")
        assert ask("GET", "/group/0") == (200, b"\x80\0bytes")
        assert ask("PUT", "/group/1", **{"Content-Length": str(1 << 40)})[0] == 400
        ask("DELETE", "/group/1")
        assert (ask("GET", "/group/0")[0], ask("GET", "/other/0")[1]) == (404, b"kept")


@pytest.fixture
def fake_horovod(tmp_path, monkeypatch):
    """A package that stands before any real one, with a torch extension that does not import."""
    (tmp_path / "horovod" / "torch").mkdir(parents=True)
    (tmp_path / "horovod" / "__init__.py").touch()
    (tmp_path / "horovod" / "torch" / "__init__.py").write_text(
        "raise ImportError('undefined symbol: _ZN3c10')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "horovod" / "torch" / "mpi_lib_v2.so"
    sys.modules.pop("horovod", None)


def test_asking_for_an_absent_horovod_names_the_cause_and_the_command(regression, store):
    assert importlib.util.find_spec("horovod") is None, "this test belongs to an environment with no Horovod"
    with pytest.raises(ValueError, match=f"Horovod is not installed.*{COMMAND}"):
        Torch().estimator(collective="horovod", store=store).fit_on_parquet(**regression.paths)
    from horovod_spark_ext.lightning import HorovodStrategy

    with pytest.raises(ImportError, match=f"Horovod is not installed.*{COMMAND}"):
        HorovodStrategy()


def test_a_horovod_built_for_another_framework_is_passed_over_in_silence(regression, fake_horovod, capfd):
    with pytest.raises(ValueError, match=f"built without its torch operations.*{COMMAND}"):
        Torch().estimator(collective="horovod").fit_on_parquet(**regression.paths)
    Torch().estimator(verbose=2).fit_on_parquet(**regression.paths)
    printed = capfd.readouterr()
    assert "1 worker, on torch.distributed" in printed.out and "Warning" not in printed.err


def test_a_broken_horovod_is_an_error_if_asked_for_and_else_one_warning(regression, fake_horovod, capfd):
    from horovod_spark_ext.common.backend import LocalBackend, WorkerError

    fake_horovod.touch()
    with pytest.raises(WorkerError, match=f"undefined symbol: _ZN3c10.*{COMMAND}"):
        Torch().estimator(collective="horovod").fit_on_parquet(**regression.paths)
    capfd.readouterr()
    model = Torch().estimator(backend=LocalBackend(2), verbose=2).fit_on_parquet(**regression.paths)
    assert Torch().weights(model.getModel()).all()
    printed = capfd.readouterr()
    assert printed.err.count("undefined symbol") == 1 and "2 workers, on torch.distributed" in printed.out


def test_the_installer_shows_the_builds_progress_and_its_error(capsys):
    build = "print('[  4%] a', '[ 12%] b', '[ 15%] c', '[ 31%] d', 'error: no header', sep='\\n'); exit(2)"
    with pytest.raises(install_horovod.InstallError, match="failed:\nerror: no header"):
        install_horovod._run([sys.executable, "-c", build], {})
    assert capsys.readouterr().out == "Compiling: 12%\nCompiling: 31%\n"


@pytest.mark.parametrize(("present", "named"), [([], "C++ compiler"), (["c++"], "CMake")])
def test_the_installer_names_a_missing_tool(tmp_path, present, named):
    for name in present:
        (tmp_path / name).touch(0o755)
    command = [sys.executable, "-m", "horovod_spark_ext.install_horovod", "--frameworks", "torch"]
    result = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 1 and f"needs {'a ' * (not present)}{named}" in result.stderr
