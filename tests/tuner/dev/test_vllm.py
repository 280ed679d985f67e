from gemmtune.tuner.dev.vllm.__main__ import agreement


def test_each_request_is_compared_up_to_its_first_different_token():
    expected = [[(1, -1.0), (2, -2.0), (3, -3.0)], [(4, -1.0)]]
    found = [[(1, -1.1), (9, -2.0), (3, -8.0)], [(4, -1.3)]]
    assert agreement(found, expected) == (
        "2 of 4 tokens are the same, and their log-probabilities differ by 0.2000 on average and 0.3000 at most"
    )


def test_outputs_with_nothing_in_common_do_not_count_as_close():
    assert agreement([[(1, -1.0)]], [[(2, -1.0)]]) == "no token is the same"
