"""Runs the code in the manual and in examples/. A page is named as in "recipes/table", or "../README"."""

import ast
import functools
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

from tests.conftest import ROOT

_blocks_run = set()


def script(path):
    # Under a name that cannot be imported, so that its classes travel to workers as a script's do.
    return runpy.run_path(str(ROOT / path))


def blocks(path, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / path).read_text(encoding="utf-8"), re.DOTALL)


def runs(page, language="python", only=None):
    """Declares the test that runs a page's blocks in one language, or those whose positions are in `only`.

    That test fails unless it has taken each of them. tests/docs/test_site.py finds undeclared blocks.
    """

    def declare(test):
        @functools.wraps(test)
        def checked(*args, **kwargs):
            _blocks_run.clear()
            test(*args, **kwargs)
            for index in only or range(len(blocks(f"docs/{page}.md", language))):
                assert (page, language, index) in _blocks_run, (
                    f"{test.__name__} did not run {language} block {index} of {page}.md"
                )

        return checked

    return declare


def take(page, language="python", replace=(), only=None):
    """Returns a page's blocks as one text, for the caller to run.

    `replace` has pairs of texts, to put this machine in place of the page's buckets and clusters.
    """
    found = blocks(f"docs/{page}.md", language)
    positions = only or range(len(found))
    code = "\n".join(found[index] for index in positions)
    for old, new in replace:
        assert old in code, f"{page}.md no longer has {old}"
        code = code.replace(old, str(new))
    _blocks_run.update((page, language, index) for index in positions)
    return code


def run_part(page, code, names):
    """Runs some of a page's code in `names`, for a page whose blocks are alternatives."""
    index = next(index for index, block in enumerate(blocks(f"docs/{page}.md")) if code in block)
    exec(compile(code, page, "exec"), names)
    _blocks_run.add((page, "python", index))


def run_page(page, names, replace=(), only=None):
    """Runs a page's Python in `names`, and returns the values of its bare expressions.

    The `...` among an estimator's arguments stands for `names["given"]`.
    """
    code = re.sub(r"(Estimator\(\s*)\.\.\.,", r"\1**given,", take(page, "python", replace, only))
    names["__name__"] = "manual"
    values = []
    for statement in ast.parse(code).body:
        if isinstance(statement, ast.Expr):
            values.append(eval(compile(ast.Expression(statement.value), page, "eval"), names))
        else:
            exec(compile(ast.Module([statement], []), page, "exec"), names)
    return values


def run_shell(page, replace=(), only=None, cwd=ROOT):
    """Runs a page's `sh` blocks with this Python first on the PATH, and returns what they print."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = ["bash", "-euo", "pipefail", "-c", take(page, "sh", replace, only)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
