"""A plugin for `make test-oldest`: the tests that the oldest libraries cannot pass, by the reason.

Each must fail, and docs/tested.md lists those that a user may meet.
"""

import pytest

_CANNOT_PASS = {
    "On torch 2.6, a compiled model is not tiled": [
        "test_a_compiled_model_is_tiled_and_stays_one_graph[",
        "test_ranks_with_unequal_tiles_or_none_get_the_exact_gradients",
    ],
    "transformers 4.57's Doge sees later tokens under sdpa, and is rightly refused": [
        "test_isolating_models_pass_in_any_precision[doge]",
        "test_the_verdict_is_the_same_without_gradients[doge]",
    ],
    "transformers 4.57's model raises an error of its own": [
        "test_a_model_that_the_trainers_refuse_is_an_error",
        "test_causal_models_take_padded_rows_in_half_precision[recurrent_gemma]",
        "test_rounding_in_half_precision_is_no_fault[mistral3]",
    ],
    "Trainer cannot load an optimiser on several CPU processes": [
        "test_two_ranks_train_the_language_model_and_save_the_whole",
    ],
    "TRL 0.24 drops the labels in packing, and is refused for that instead": [
        "test_a_second_shift_is_refused[TRL, packing]",
        "test_a_trainer_that_would_lose_the_weights_is_stopped[TRL, packing]",
    ],
    "transformers 5 gives the tokenizer a post-processor, which is in the recorded fingerprint": [
        "test_the_result_is_as_recorded[a stream's stored settings]",
        "test_the_result_is_as_recorded[the same with options]",
        "test_the_result_is_as_recorded[the same for ",
    ],
}


def pytest_collection_modifyitems(items):
    for item in items:
        for reason, names in _CANNOT_PASS.items():
            if item.name.startswith(tuple(names)):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
