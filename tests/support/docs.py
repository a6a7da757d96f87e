"""The code that the manual shows."""

import re
import textwrap

from tests.support.processes import ROOT

EXAMPLES = ROOT / "docs" / "examples"


def blocks(page, language="python"):
    """The code of each ``code-block`` of a page in docs/, or of ``README.rst``."""
    text = (ROOT / page if page == "README.rst" else ROOT / "docs" / page).read_text(encoding="utf-8")
    directive = rf"^( *)\.\. code(?:-block)?:: {language}\n(?:\1 +:.*\n)*((?:\1 +.*\n| *\n)+)"
    found = [textwrap.dedent(body).strip("\n") + "\n" for _, body in re.findall(directive, text + "\n", re.MULTILINE)]
    assert found, f"{page} has no {language} code"
    return found
