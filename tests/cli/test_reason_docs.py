"""`docs/reasons.md` is generated from the code tables. To bring it up to date, run this file with Python."""

from pathlib import Path

from nnx_codemod.cli.explain import CODES, SECTIONS

PAGE = Path(__file__).parents[2] / "docs" / "reasons.md"


def page():
    blocks = [
        "# Reason codes",
        "Reports name each fallback and note by a code. `nnx-codemod explain CODE` prints its entry.",
    ]
    for heading, codes in SECTIONS.items():
        blocks.append(f"## {heading}")
        for name, code in sorted(codes.items()):
            blocks += [f"### `{name}`", f"**{code.title}.** {code.why}", f"What to do: {code.remedy}"]
    return "\n\n".join(blocks) + "\n"


def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == page(), f"run `python {__file__}`"


def test_no_code_has_two_meanings():
    assert sum(map(len, SECTIONS.values())) == len(CODES)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
