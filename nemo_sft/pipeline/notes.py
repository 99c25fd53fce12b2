"""What may be noted of a kept row, with the remedy."""

NOTES = {
    "split": "the chat template rewrites earlier turns, so replies are trained in examples of their own, as served",
    "thinking_on": "a reply reasons, so the chat template's thinking is switched on; serve such requests with it on",
    "already_templated": "the prompt holds control tokens, so it is taken as written, without the chat template",
    "windowed": "divided into several examples that fit seq_length",
    "continued": "running text goes on in further examples that fit seq_length",
    "truncated": "cut to fit seq_length",
    "cut_inside_answer": "an answer is cut short, and left with no stop token",
    "cut_inside_reasoning": "a reply is cut within its reasoning, so its answer is never trained",
    "cut_question": "the last request is cut",
    "replies_cut_off": 'whole replies are left out (overflow="fit" trains them all)',
    "cut_tool_result": "a reply is trained on only part of the tool's result that it answers",
    "untrained_reply": "the last reply is flagged as not to be trained, so it is neither prompt nor reference "
    "(remove the reply or its flag with a transform)",
    "example_dropped": "gave several examples, of which some were dropped",
    "escaped_control_token": "a control token typed in a message was kept as text",
    "escaped_in_reply": "a control token in trained text was spelt out, so the model learns its letters "
    '(remove it, or pass special_tokens_in_text="keep" to train it as a token)',
    "empty_reply": "a trained reply or completion is empty, so the model learns to say nothing "
    "(fill it in, or leave the row out)",
    "empty_reasoning": "a reply does not reason, so the chat template's empty reasoning block is trained",
    "blank_column": "a column that may have been meant to hold part of the example is null or empty, and the row is "
    "read without it (fill it in, or leave the row out, with a transform)",
    "straddling_token": "a trained token also holds the end of the prompt",
    "uneven_opening": "the chat template opens one side's reply with text that the other lacks, which is scored so "
    'that both have one prompt (pass history="split" to give both the prompt that is served)',
    "empty_rejected": "a rejected reply is empty, so the pair teaches only not to stop at once "
    "(fill it in, or leave the row out)",
    "masked_side": "a side holds tokens that are not scored, such as a tool's result, so the rows have chosen_mask and "
    "rejected_mask (SFTDataModule obeys them; a trainer that reads only the ids would score those tokens)",
    "ambiguous_labels": "labels that fit both conventions were read as shifted, like those of the other rows",
    "no_stop_token": "the chat template gives a reply no stop token, or a row's segments hold none",
    "differs_from_serving": "the chat template gives a reply another context or stop token than it has when served "
    '(pass history="split" to train each reply as it is served; `nemo-sft inspect` shows the two texts)',
    "doubled_reasoning": "the chat template opens a reasoning block ahead of the one that a reply has "
    '(pass history="split" to train one block)',
    "lost_reasoning": 'the chat template leaves out reasoning (pass history="split" to train it)',
    "lost_reasoning_thinking_off": "the chat template leaves out reasoning, since its serving prompt closes the "
    'reasoning block (switch thinking on, as with chat_template_kwargs={"enable_thinking": True}, '
    "or remove the reasoning)",
    "think_tags_added": "the chat template has no form for reasoning, so it is trained between <think> tags "
    "(to say that this is meant, write those tags into the replies; or pass a chat_template that has reasoning)",
    "lost_reply_text": "the chat template leaves out part of a reply's text "
    "(remove that part, or pass a chat_template that writes it)",
    "lost_arguments": "the chat template leaves out a tool call's arguments, or part of them "
    "(pass a chat_template that writes them)",
    "lost_system_message": "the chat template leaves out the system message "
    "(put it into the first request with a transform, or pass a chat_template that writes it)",
    "lost_tool_definitions": "the chat template leaves out the tool definitions",
    "lost_text_beside_calls": "the chat template leaves out a reply's text when it has tool calls",
}

# What the user asked for, or was the right thing to do. These are lines in the report, and never warnings.
ROUTINE = {
    *("split", "thinking_on", "already_templated", "windowed", "continued"),
    *("empty_reasoning", "straddling_token", "escaped_control_token"),
}
# One warning covers them all.
CUTS = ("truncated", "cut_inside_answer", "cut_inside_reasoning", "cut_question", "replies_cut_off", "cut_tool_result")
