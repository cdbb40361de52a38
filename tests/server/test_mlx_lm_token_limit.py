"""A request's token limit in `exaone_mlx.mlx_lm_server`."""

from tools.rigs.servers import serving


def test_mlx_lms_handler_takes_any_token_limit_over_the_servers():
    request = {"prompt": "a", "temperature": 0, "logit_bias": {"70": 100}}
    with serving("--max-tokens", 2, module=("exaone_mlx.mlx_lm_server",)) as server:

        def generated(**fields):
            _, response = server.call("/v1/completions", request | fields)
            return response["usage"]["completion_tokens"], response["choices"][0]["text"]

        count, text = generated()
        assert count == 2
        for field in ("max_tokens", "max_completion_tokens"):
            assert generated(**{field: 32768}, stop=text * 2)[0] == 4
