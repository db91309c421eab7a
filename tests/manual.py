"""Runs the code in the manual and in examples/."""

import ast
import functools
import re
import runpy

from tests.conftest import ROOT

_pages_run = set()


def script(path):
    # Under a name that cannot be imported, so that its classes travel to workers as a script's do.
    return runpy.run_path(str(ROOT / path))


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def runs(page):
    """Declares the test that runs a page's code. That test fails unless the code has run by its end."""

    def declare(test):
        @functools.wraps(test)
        def checked(*args, **kwargs):
            _pages_run.clear()
            test(*args, **kwargs)
            assert page in _pages_run, f"{test.__name__} ran no code of {page}.md"

        return checked

    return declare


def run_part(page, code, names):
    """Runs some of a page's code in `names`, for a page whose blocks are alternatives."""
    assert any(code in block for block in blocks(f"docs/{page}.md"))
    exec(compile(code, page, "exec"), names)
    _pages_run.add(page)


def run_page(page, names, replace=()):
    """Runs a page's blocks in `names`, and returns the values of their bare expressions.

    The `...` among an estimator's arguments stands for `names["given"]`. `replace` has pairs of texts, to put
    this machine in place of the page's buckets and clusters.
    """
    code = re.sub(r"(Estimator\(\s*)\.\.\.,", r"\1**given,", "\n".join(blocks(f"docs/{page}.md")))
    for old, new in replace:
        assert old in code, f"{page}.md no longer has {old}"
        code = code.replace(old, str(new))
    names["__name__"] = "manual"
    values = []
    for statement in ast.parse(code).body:
        if isinstance(statement, ast.Expr):
            values.append(eval(compile(ast.Expression(statement.value), page, "eval"), names))
        else:
            exec(compile(ast.Module([statement], []), page, "exec"), names)
        _pages_run.add(page)
    return values
