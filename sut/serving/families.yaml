# How each family of models writes its reasoning and its calls. The first family that fits a model is taken.
#
# marks      a chat template of this family holds all of these
# fields     the fields of a response template, as transformers' parser takes them. They split an answer up
# call       one more such field, which reads the text of one call. Its opening captures the tool's name
# thought    what opens the reasoning, which a prompt may have done already
# handover   tokens with which the model waits for a tool, and which not every checkpoint lists as an EOS
# history    the key under which the chat template reads earlier reasoning
# one_call   the chat template writes only one call of a message

- name: Qwen3.5 and Qwen3-Coder
  marks: [<tool_call>, <function=, <parameter=]
  thought: <think>
  fields: &qwen
    reasoning_content: &think {open_pattern: '\A\s*<think>', close: </think>}
    tool_calls: {open: <tool_call>, close: </tool_call>}
    content: {}
  call:
    open_pattern: '\A\s*<function=(?P<name>[^>\n]+)>'
    close_pattern: '</function>\s*\Z'
    content: xml-inline
    # One newline at each end is markup. Any other space belongs to the value, which may be code.
    content_args: {tag_pattern: '<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>'}

- name: Qwen2.5 and Qwen3
  marks: [<tool_call>, <|im_start|>, '{"name"']
  thought: <think>
  fields: *qwen
  call:
    open_pattern: '\A\s*\{\s*"name"\s*:\s*"(?P<name>[^"]+)"\s*,\s*"arguments"\s*:'
    close_pattern: '\}\s*\Z'
    content: json

- name: Llama 3
  marks: [<|start_header_id|>, ipython, '"parameters"']
  handover: [<|eom_id|>]
  one_call: true
  fields:
    # No mark sets a call apart, so it is an answer that begins as this JSON does.
    tool_calls:
      open_pattern: '\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*(?:"type": "function",\s*)?"name"\s*:\s*"[^"]+"\s*,\s*"(?:parameters|arguments)"\s*:)'
    content: {close: <|python_tag|>}
  call:
    open_pattern: '\A\{[^{]*?"name"\s*:\s*"(?P<name>[^"]+)"\s*,\s*"\w+"\s*:'
    close_pattern: '\}\s*\Z'
    content: json

- name: gpt-oss
  marks: [<|channel|>, <|call|>]
  handover: [<|call|>]
  history: thinking
  one_call: true
  fields:
    reasoning_content: {open: <|channel|>analysis<|message|>, close: <|end|>}
    # The recipient may come before or after the channel.
    tool_calls:
      open_pattern: '(?:\A|<\|start\|>assistant|<\|channel\|>\w+) to='
      close: [<|call|>, <|end|>]
    content:
      close_pattern: '<\|end\|>|<\|start\|>assistant|<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>)?\w*<\|message\|>'
  call:
    open_pattern: '\A(?:functions\.)?(?P<name>[^\s<]+)[^{]*?<\|message\|>'
    content: json

- name: DeepSeek-V3.2 and V4
  marks: [｜DSML｜, invoke name=]
  thought: <think>
  fields:
    reasoning_content: *think
    tool_calls: {open: '<｜DSML｜invoke ', close: </｜DSML｜invoke>}
    content: {close: [<｜DSML｜function_calls>, </｜DSML｜function_calls>, <｜DSML｜tool_calls>, </｜DSML｜tool_calls>]}
  call:
    open_pattern: '\Aname="(?P<name>[^"]+)">'
    content: xml-inline
    content_args:
      tag_pattern: '<｜DSML｜parameter name="(?P<key>[^"]+)" string="(?P<string>true|false)">(?P<value>.*?)</｜DSML｜parameter>'
      value_parser_by: {group: string, parsers: {'false': {name: json}}}

- name: DeepSeek-R1, V3 and V3.1
  marks: [<｜tool▁call▁begin｜>]
  thought: <think>
  fields:
    reasoning_content: *think
    tool_calls: {open: <｜tool▁call▁begin｜>, close: <｜tool▁call▁end｜>}
    content: {close: [<｜tool▁calls▁begin｜>, <｜tool▁calls▁end｜>]}
  call:
    # Before V3.1, the name follows the separator, and the arguments are fenced.
    open_pattern: '\A(?:function<｜tool▁sep｜>)?(?P<name>[^\s<{]+)(?:\n```json|<｜tool▁sep｜>(?=\s*\{))'
    close_pattern: '(?:```\s*)?\Z'
    content: json

- name: Gemma 4
  marks: [<|tool_call>, <|"|>]
  thought: <|channel>thought
  handover: [<|tool_response>]
  fields:
    reasoning_content: {open: <|channel>thought, close: <channel|>}
    tool_calls: {open: <|tool_call>, close: <tool_call|>}
    content: {}
  call:
    open_pattern: '\Acall:(?P<name>[^\s{]+)(?=\{)'
    content: json
    content_args: {unquoted_keys: true, string_delims: [[<|"|>, <|"|>]]}
