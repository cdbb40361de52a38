"""The flags of `exaone-mlx serve`."""

from tools.rigs.servers import serving


def test_a_servers_name_and_seed(demo):
    with serving("--served-model-name", "my/model", "--seed", 1, "--temp", 50, "--max-tokens", 8) as server:
        assert [card["id"] for card in server.call("/v1/models")[1]["data"]] == ["my/model"]
        for own in ({}, {"seed": 2}):
            reply = server.call("/v1/completions", {"prompt": "a"} | own)[1]
            expected = demo.generate("a", temperature=50, max_tokens=8, seed=own.get("seed", 1))
            assert (reply["model"], reply["choices"][0]["text"]) == ("my/model", expected.text)
