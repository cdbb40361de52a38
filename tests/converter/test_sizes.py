"""The sizes that each Mac is offered."""

import json
import re

import mlx.core as mx
import pytest

from exaone_mlx import convert
from exaone_mlx.cli.main import main
from exaone_mlx.config import Config
from exaone_mlx.converter.options import Options
from exaone_mlx.converter.plan import all_units
from exaone_mlx.converter.recipe import Recipe
from exaone_mlx.converter.sizes import advise, advise_on_236b
from exaone_mlx.model.linear import Format
from tests.support.hub_mock import REPO, hub_here
from tests.support.mac import pretend_mac
from tests.support.real_models import CONFIG_2_0, CONFIG_236B, FIRST_GENERATION
from tools.rigs.servers import ROOT

SAFE, DEFAULT, READY_MADE = {"bpw": 4.5}, {}, None


@pytest.mark.parametrize(
    "installed, offered, streamed",
    [
        (16, [], []),
        (64, [SAFE, DEFAULT], [True, True]),
        (96, [SAFE, DEFAULT, {"fit": "96GB"}], [True, True, False]),
        (128, [SAFE, DEFAULT, {"fit": "128GB"}], [True, True, False]),
        (192, [DEFAULT, SAFE], [False, False]),
        (256, [DEFAULT, SAFE, READY_MADE], [False, False, False]),
    ],
)
def test_each_mac_is_offered_sizes_that_run_on_it(monkeypatch, installed, offered, streamed):
    pretend_mac(monkeypatch, installed)
    choices = advise_on_236b().choices
    assert [choice.keywords for choice in choices] == offered
    assert [choice.speed.is_streamed for choice in choices] == streamed
    for choice in choices:
        assert ("at risk" in choice.quality) == ("at risk" in choice.summary.risk) == ("--fit" in choice.flags)
        published = 193e9 if choice.keywords is READY_MADE else FIRST_GENERATION.nbytes
        assert choice.download == pytest.approx(published, rel=0.005)


@pytest.mark.parametrize(
    "installed, wired, needs_sysctl",
    [(128, 107.52, [True] * 3), (128, 120, [False] * 3), (256, 192, [False, False, True]), (256, 222.72, [False] * 3)],
)
def test_the_sysctl_goes_with_the_sizes_that_it_helps(monkeypatch, installed, wired, needs_sysctl):
    pretend_mac(monkeypatch, installed, wired)
    assert [bool(choice.sysctl) for choice in advise_on_236b().choices] == needs_sysctl


def test_an_ultra_chip_is_projected_as_one(monkeypatch):
    pretend_mac(monkeypatch, 128)
    on_a_max, device = advise_on_236b(), mx.device_info()
    monkeypatch.setattr(mx, "device_info", lambda: device | {"device_name": "Apple M2 Ultra"})
    on_an_ultra = advise_on_236b()
    assert on_an_ultra.choices[0].speed.low > on_a_max.choices[0].speed.low
    assert "an Ultra chip" in on_an_ultra.lines()[-1] and "a Max chip" in on_a_max.lines()[-1]


@pytest.mark.parametrize("config, installed", [(CONFIG_236B, 128), (CONFIG_2_0, 512)])
def test_a_dry_run_starts_with_sizes_whose_flags_give_them(tmp_path, monkeypatch, capsys, config, installed):
    def dry_run(*flags):
        main(["convert", "--hf-path", str(tmp_path), "--dry-run", *flags])
        return capsys.readouterr().out

    pretend_mac(monkeypatch, installed)
    (tmp_path / "config.json").write_text(json.dumps(config))
    shown = dry_run()
    assert shown.startswith(f"For this {installed} GB Mac we recommend size 1: --bpw 4.5.")
    rows = re.findall(r"^\| \d \| (.+?) +\| ([\d.]+) .*\| ([\d.]+ GiB) +\|$", shown, re.M)
    assert len(rows) >= 2
    for flags, bits, disk in rows:
        plan = dry_run(*flags.removeprefix("the default").split()).partition("The plan for this command")[2]
        assert f"{float(re.search(r'([0-9.]+) bits per weight', plan)[1]):.1f}" == bits
        assert re.search(rf"disk needed +{disk}", plan)


def test_the_download_is_what_the_hub_then_sends(tiny_folder, tmp_path, monkeypatch):
    pretend_mac(monkeypatch, 128)
    assert convert(tiny_folder, dry_run=True).advice.choices[0].download == 0
    with hub_here(tiny_folder, tmp_path / "home") as hub:
        choice = convert(REPO, dry_run=True).advice.choices[0]
        hub.counts.clear()
        convert(REPO, tmp_path / "out", calibration=False)
    assert choice.download == pytest.approx(hub.counts["bytes"], rel=0.1)


def readme_rows(monkeypatch):
    rows = []
    for installed in (64, 96, 128, 192, 256):
        pretend_mac(monkeypatch, installed)
        for rank, choice in enumerate(advise_on_236b().choices):
            size = f"`{choice.flags}`" if choice.keywords else choice.flags
            cells = [f"{installed} GB", f"**{size}**"] if rank == 0 else ["", size]
            cells += [choice.quality, str(choice.speed), "from the SSD" if choice.speed.is_streamed else "in memory"]
            cells += [f"{choice.speed.longest_context // 1024}K"]
            cells += [f"{nbytes / 1e9:.0f} GB" for nbytes in (choice.download, choice.disk)]
            rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def test_the_readme_has_the_same_sizes(monkeypatch):
    rows = readme_rows(monkeypatch)
    assert f"---|\n{rows}\n\n" in (ROOT / "README.md").read_text(), f"the table should be:\n{rows}"


@pytest.mark.parametrize("bits, safe, default_quality", [(8, 4.5, "6 bits"), (6, 4.9, "5 bits")])
def test_the_error_of_a_6_bit_source_counts_against_each_size(monkeypatch, bits, safe, default_quality):
    pretend_mac(monkeypatch, 128)
    config = Config.parse(CONFIG_236B)
    stored = {path: Format(bits, 64) for unit in all_units(config, mtp=False) for path in unit.paths}
    source = Recipe(config, True, 2, Options(bpw=4.5), stored=stored)
    assert ("at risk" in source.summary().risk) == (bits == 6)
    recommended, default, _ = advise("conversion", source, download=0, working_room=0).choices
    assert recommended.keywords == {"bpw": safe} and "at risk" not in recommended.summary.risk
    assert default.quality.endswith(default_quality)
