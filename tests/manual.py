"""Runs the code in the manual and in examples/."""

import ast
import re
import runpy

from tests.conftest import ROOT


def script(path):
    # Under a name that cannot be imported, so that its classes travel to workers as a script's do.
    return runpy.run_path(str(ROOT / path))


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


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
    return values
