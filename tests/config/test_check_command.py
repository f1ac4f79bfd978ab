import re
from pathlib import Path

from click.testing import CliRunner

from rollpool.dispatcher.routing.command import command

DOCS = Path(__file__).parents[2] / "docs"


def check(tmp_path, text):
    path = tmp_path / "rollpool.yaml"
    path.write_text(text)
    return CliRunner().invoke(command, ["check", str(path)])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_manuals_example_prints_the_tables_that_the_manual_shows(tmp_path):
    result = check(tmp_path, blocks("routing.md", "yaml")[0])
    assert result.exit_code == 0
    assert result.output.startswith(blocks("routing.md", "text")[0])


def test_the_config_page_has_a_valid_example(tmp_path):
    result = check(tmp_path, blocks("config.md", "yaml")[0])
    assert result.exit_code == 0
    assert "max_n: 64" in result.output


def test_a_bad_file_exits_with_its_cause(tmp_path):
    result = check(tmp_path, "modles: []")
    assert result.exit_code == 1
    assert "modles: unknown key; the nearest valid key here is 'models'" in result.output
