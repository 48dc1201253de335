from markdown_it import MarkdownIt

from durabench.report.render.markdown import markdown_page
from durabench.report.wording import printable
from tests.report.canned import AWKWARD, awkward, loaded, typical


def tokens(results):
    blocks = MarkdownIt("commonmark").enable("table").parse(markdown_page(results))
    return [*blocks, *(child for block in blocks for child in block.children or [])]


def test_it_has_the_answers_the_code_and_the_failures(tmp_path):
    found = tokens(loaded(tmp_path, typical()))
    code = "".join(token.content for token in found if token.type == "fence")
    assert "durabench.save(state, path)" in code
    assert "durabench replay" in code
    assert "What to use" in [token.content for token in found]


def test_users_text_stays_text(tmp_path):
    found = tokens(loaded(tmp_path, awkward()))
    assert not {t.type for t in found} & {
        "html_inline",
        "html_block",
        "link_open",
        "em_open",
        "code_inline",
    }
    assert printable(AWKWARD) in [token.content for token in found if token.type == "text"]
