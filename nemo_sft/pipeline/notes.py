"""What may be noted of a kept row, with the remedy."""

NOTES = {
    "truncated": "cut to fit seq_length",
    "cut_inside_answer": "an answer is cut short, and left with no stop token "
    '(raise seq_length, or pass overflow="drop")',
    "cut_question": "nothing else could give way, so the prompt's last request is cut (raise seq_length)",
    "untrained_reply": "the last reply is flagged as not to be trained, so it is neither prompt nor reference "
    "(remove the reply or its flag with a transform)",
    "example_dropped": "gave several examples, of which some were dropped",
    "escaped_control_token": "a control token typed in a message was kept as text",
    "escaped_in_reply": "a control token in trained text was spelt out, so the model learns its letters "
    '(remove it, or pass special_tokens_in_text="keep" to train it as a token)',
    "empty_reply": "a trained reply or completion is empty, so the model learns to say nothing "
    "(fill it in, or leave the row out)",
    "empty_reasoning": "the chat template adds an empty reasoning block, so the model learns to skip its reasoning "
    '(give the replies reasoning, or pass chat_template_kwargs={"enable_thinking": False} if the template reads that)',
    "blank_column": "a column that may have been meant to hold part of the example is null or empty, and the row is "
    "read without it (fill it in, or leave the row out, with a transform)",
    "straddling_token": "a trained token also holds the end of the prompt",
    "ambiguous_labels": "labels that fit both conventions were read as shifted, like those of the other rows",
    "no_stop_token": "the chat template gives a reply no stop token, or a row's segments hold none",
    "lost_reasoning": 'the chat template leaves out reasoning (history="split" keeps it where later turns erase it)',
    "lost_system_message": "the chat template leaves out the system message",
    "lost_tool_definitions": "the chat template leaves out the tool definitions",
    "lost_text_beside_calls": "the chat template leaves out a reply's text when it has tool calls",
}
