"""The code in the docs runs, their commands parse, and their links resolve.

Examples that name a pretrained model download it once, as they would for a reader.
"""

import itertools
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from PIL import Image
from skimage.data import chelsea

from benchmarks import vlfeat
from univfast import cli
from univfast.data.samples import write_sample_tasks

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
COMMAND = re.compile(r"(?:^|-m )univfast ([a-z-].*)", re.MULTILINE)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def tokens(page, *types):
    for block in MarkdownIt().enable("table").parse(page.read_text("utf-8")):
        yield from (token for token in [block, *(block.children or [])] if token.type in types)


def anchors(page):
    kinds = list(tokens(page, "heading_open", "inline"))
    titles = [text.content for tag, text in itertools.pairwise(kinds) if tag.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.fixture(scope="session")
def readers_files(tmp_path_factory):
    """All that an example may take for granted: the demo's tasks, halved, and a photo."""
    folder = tmp_path_factory.mktemp("reader")
    write_sample_tasks(folder / "tasks")
    for image in folder.glob("tasks/*/*/*/*[13579].png"):
        image.unlink()
    Image.fromarray(chelsea()).save(folder / "photo.jpg")
    return folder


@every_page
def test_python_runs(page, readers_files, tmp_path, monkeypatch, request):
    monkeypatch.chdir(shutil.copytree(readers_files, tmp_path / "reader"))
    torch.manual_seed(0)
    namespace = {"__name__": "__main__"}
    for block in tokens(page, "fence"):
        if block.info == "python":
            if "import vlfeat" in block.content and not vlfeat.available():
                pytest.skip("the rest of the page needs libvlfeat-dev")
            if "from_wordnet" in block.content:
                request.getfixturevalue("wordnet")
            # The padding gives tracebacks the page's own line numbers.
            exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), namespace)


@every_page
def test_commands_parse(page, capsys):
    for code in tokens(page, "fence", "code_inline"):
        if code.info not in ("sh", ""):
            continue
        for command in COMMAND.findall(code.content.replace("\\\n", " ")):
            words = shlex.split(command, comments=True)
            if code.info == "sh" and not {"--help", "--version"} & set(words):
                cli.make_parser().parse_args(words)
                continue
            # A synopsis, or a mention in the text, need not be whole.
            with pytest.raises(SystemExit, match="0"):
                cli.main([words[0], "--help"])
            known = re.findall(r"--[\w-]+", capsys.readouterr().out)
            assert set(re.findall(r"--[\w-]+", " ".join(words[1:]))) <= set(known), command


@every_page
def test_links_resolve(page):
    for link in tokens(page, "link_open", "image"):
        address = link.attrs.get("href") or link.attrs["src"]
        if "://" not in address:
            path, _, anchor = address.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), address
            assert not anchor or anchor in anchors(target), address
