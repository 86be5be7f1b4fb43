# How each family of models writes its reasoning and its calls. The first family that fits a model is taken.
#
# marks      a chat template of this family holds all of these
# fields     the fields of a response template, as transformers' parser takes them. They split an answer up
# call       one more such field, which reads the text of one call. Its opening captures the tool's name
# thought    what opens the reasoning, which a prompt may have done already
# handover   tokens with which the model waits for a tool, and which not every checkpoint lists as an EOS
# history    the key under which the chat template reads earlier reasoning
# one_call   the chat template writes only one call of a message
# lists_tools  if false, a chat template may leave tools out. The server then writes them, and earlier calls
# writes     what a grammar makes the model write:
#   thought, answer   around the reasoning, and around the content
#   calls, between    the ways to enclose all calls, and what parts two of them
#   call              one call. Its arguments are a JSON object, unless there are the next three
#   text, value       an argument that is a text, and one that is JSON
#   comma             what parts two arguments
#   no_text           a pattern for content that the parser would take for a call, if no mark opens one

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
  writes:
    call: "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>"
    between: "\n"
    text: &parameter "<parameter=$key>\n$value\n</parameter>\n"
    value: *parameter

- name: Qwen2.5 and Qwen3
  marks: [<tool_call>, <|im_start|>, '{"name"']
  thought: <think>
  fields: *qwen
  call:
    open_pattern: '\A\s*\{\s*"name"\s*:\s*"(?P<name>[^"]+)"\s*,\s*"arguments"\s*:'
    close_pattern: '\}\s*\Z'
    content: json
  writes:
    call: "<tool_call>\n{\"name\": \"$name\", \"arguments\": $arguments}\n</tool_call>"
    between: "\n"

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
  writes:
    calls: [$calls, <|python_tag|>$calls]
    call: '{"name": "$name", "parameters": $arguments}'
    no_text: '\s*(?:<\|python_tag|\{\s*"(?:name|type)")(?s:.*)'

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
  writes:
    thought: <|channel|>analysis<|message|>$text<|end|><|start|>assistant
    answer: <|channel|>final<|message|>$text
    call: <|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments
    no_text: '(?s:.*)<\|(?:start|channel)\|>(?s:.*)'

- &dsml
  name: DeepSeek-V3.2
  marks: [｜DSML｜, invoke name=, function_calls>]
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
  writes: &invoke
    calls: ["<｜DSML｜function_calls>\n$calls</｜DSML｜function_calls>"]
    call: "<｜DSML｜invoke name=\"$name\">\n$arguments</｜DSML｜invoke>\n"
    text: "<｜DSML｜parameter name=\"$key\" string=\"true\">$value</｜DSML｜parameter>\n"
    value: "<｜DSML｜parameter name=\"$key\" string=\"false\">$value</｜DSML｜parameter>\n"

- <<: *dsml
  name: DeepSeek-V4
  marks: [｜DSML｜, invoke name=]
  writes: {<<: *invoke, calls: ["<｜DSML｜tool_calls>\n$calls</｜DSML｜tool_calls>"]}

- &fenced
  name: DeepSeek-R1 and V3
  marks: [<｜tool▁call▁begin｜>, '```json']
  lists_tools: false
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
  writes:
    calls: &calls [<｜tool▁calls▁begin｜>$calls<｜tool▁calls▁end｜>]
    call: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>"
    between: "\n"

- <<: *fenced
  name: DeepSeek-V3.1
  marks: [<｜tool▁call▁begin｜>]
  writes: {calls: *calls, call: <｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>}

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
  writes:
    thought: <|channel>thought$text<channel|>
    call: <|tool_call>call:$name{$arguments}<tool_call|>
    text: $key:<|"|>$value<|"|>
    value: $key:$value
    comma: ','
