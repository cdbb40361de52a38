"""Tools that are declared by their type: the model is offered them, and the client gets their own kind of call."""

import json

import pytest

from tests.support.replies import allows, json_call
from tools.demo.conversations import user

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
QUICK = {"reasoning": {"effort": "none"}}
SEARCH = {"type": "tool_search", "execution": "client"}
UPDATE = {"type": "update_file", "path": "a", "diff": "@@\n-a\n+b"}
DELETE = {"type": "delete_file", "path": "a"}


def function(name):
    return {"type": "function", "name": name, "parameters": {"type": "object"}, "strict": False}


def offered(scripted):
    names = [tool["name"] for tool in scripted.options["tools"]]
    assert all(f'"name": "{name}"' in scripted.prompt for name in names)
    return names


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        (SEARCH, {"query": "a"}, {"execution": "client", "arguments": {"query": "a"}}),
        ({"type": "shell"}, {"commands": ["ls", "pwd"]}, {"action": {"commands": ["ls", "pwd"]}}),
        ({"type": "local_shell"}, {"command": ["ls"]}, {"action": {"type": "exec", "command": ["ls"], "env": {}}}),
        ({"type": "apply_patch"}, UPDATE, {"operation": UPDATE}),
        ({"type": "apply_patch"}, DELETE, {"operation": DELETE}),
    ],
)
def test_a_call_has_its_own_kind_and_returns_to_the_model(scripted, stream, tool, arguments, expected):
    kind = tool["type"]
    scripted.reply = json_call(kind, arguments)
    response = scripted.respond(stream, input="a", tools=[tool], **QUICK)
    (item,) = response.output
    assert offered(scripted) == [kind] and item.type == f"{kind}_call" and item.call_id
    assert expected.items() <= item.to_dict().items()

    scripted.reply = "Yes."
    scripted.respond(previous_response_id=response.id, input="b", **QUICK)
    assert json_call(kind, arguments).removesuffix("}}</tool_call>") in scripted.prompt


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("shell", {"commands": "rm a"}),
        ("shell", {"command": ["rm", "a"]}),
        ("shell", {"commands": ["rm a"], "cwd": "b"}),
        ("shell", {"commands": [["rm", "a"]]}),
        ("shell", {"commands": ["rm a"], "timeout_ms": "5"}),
        ("local_shell", {"command": "rm a b"}),
        ("local_shell", {"command": ["rm", "a"], "workdir": "b"}),
        ("local_shell", {"command": ["rm", 1.10]}),
        ("apply_patch", UPDATE | DELETE),
        ("apply_patch", UPDATE | {"move_to": "b"}),
        ("apply_patch", {"type": "create_file", "path": "a"}),
        ("apply_patch", {"path": "a", "diff": "+a"}),
    ],
)
def test_a_call_that_does_not_fit_is_no_command(scripted, kind, arguments):
    scripted.reply = json_call(kind, arguments)
    (item,) = scripted.respond(True, input="a", tools=[{"type": kind}], **QUICK).output
    assert (item.type, item.name, json.loads(item.arguments)) == ("function_call", kind, arguments)


def test_a_tool_behind_the_search_can_be_called_for_the_rest_of_a_chain(scripted):
    search = SEARCH | {"description": "Find vaults.", "parameters": {"properties": {"goal": {"type": "string"}}}}
    found = {"type": "namespace", "name": "vault", "description": "Holds words.", "tools": [function("open")]}
    output = {"type": "tool_search_output", "call_id": "1", "tools": [found]}
    first = scripted.respond(input=[user("a"), output], tools=[search], **QUICK)
    scripted.reply = json_call("vault.open", {})
    (item,) = scripted.respond(previous_response_id=first.id, input="b", tools=[search], **QUICK).output
    assert offered(scripted) == ["tool_search", "vault.open"] and (item.namespace, item.name) == ("vault", "open")
    assert all(text in scripted.prompt for text in ("Find vaults.", '"goal"', "Holds words."))


def test_a_local_shell_environment_shows_its_skills(scripted):
    environment = {"type": "local", "skills": [{"name": "a", "description": "Count walruses.", "path": "b"}]}
    scripted.respond(input="a", tools=[{"type": "shell", "environment": environment}], **QUICK)
    assert "Count walruses." in scripted.prompt


@pytest.mark.parametrize(
    "hosted",
    [
        {"type": "web_search"},
        {"type": "tool_search"},
        {"type": "shell", "environment": {"type": "container_auto"}},
        function("g") | {"allowed_callers": ["programmatic"]},
    ],
)
def test_a_hosted_tool_is_left_out_beside_others_and_refused_alone(scripted, hosted):
    scripted.respond(input="a", tools=[hosted, function("f")], **QUICK)
    assert offered(scripted) == ["f"]
    assert hosted["type"] in scripted.refusal(RESPONSES, {"input": "a", "tools": [hosted]})


def test_tools_that_cannot_be_offered_are_refused_by_name(scripted):
    for tool in ({"type": "computer"}, {"type": "video_read", "execution": "client"}, {"type": "shell"}):
        assert tool["type"] in scripted.refusal(RESPONSES, {"input": "a", "tools": [function("shell"), tool]})
    bash = {"type": "bash_20250124", "name": "bash"}
    for *others, kind in [(bash, "computer_20250124"), (bash, "browser_toolset_20260801"), ("web_search_20250305",)]:
        assert kind in scripted.refusal(MESSAGES, {"messages": [user("a")], "tools": [*others, {"type": kind}]})


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250124", "str_replace_editor", {"command": "insert", "insert_line": 1, "new_str": "a"}),
        ("text_editor_20250728", "str_replace_based_edit_tool", {"command": "insert", "insert_text": "a"}),
        ("memory_20250818", "memory", {"command": "rename", "old_path": "a", "new_path": "b"}),
        ("wait_20261101", "wait", {"timeout_seconds": 1}),
    ],
)
def test_anthropics_typed_tools(scripted, kind, name, arguments):
    scripted.reply = json_call(name, arguments)
    tools = [{"type": kind, "name": name, "input_examples": [{"a": "walrus"}]}, {"type": "web_search_20250305"}]
    (block,) = scripted.message(True, messages=[user("a")], tools=tools).content
    assert offered(scripted) == [name] and (block.type, block.name, block.input) == ("tool_use", name, arguments)
    assert arguments.keys() <= scripted.options["tools"][0]["parameters"]["properties"].keys()
    assert "walrus" in scripted.prompt and not (name == "str_replace_editor" and "insert_text" in scripted.prompt)


@pytest.mark.parametrize(("choice", "name"), [({"type": "shell"}, "shell"), ({"type": "function", "name": "f"}, "f")])
def test_tool_choice_forces_its_kind_of_call(scripted, choice, name):
    calls = {"shell": json_call("shell", {"commands": ["ls"]}), "f": json_call("f", {})}
    scripted.reply = calls[name]
    scripted.respond(input="a", tools=[{"type": "shell"}, function("f")], tool_choice=choice, **QUICK)
    assert [key for key, call in calls.items() if allows(scripted.llm.prompter, scripted.prepared, call)] == [name]


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_called_and_the_prompt_stays(scripted, mode):
    namespace = {"type": "namespace", "name": "n", "description": "a", "tools": [function("h")]}
    tools = [function("f"), function("g"), {"type": "shell"}, namespace]
    chosen = [{"type": "function", "name": "f"}, {"type": "shell"}, {"type": "namespace", "name": "n"}]
    fields = {"input": "a", "tools": tools, "tool_choice": {"type": "allowed_tools", "mode": mode, "tools": chosen}}
    scripted.respond(input="a", tools=tools, **QUICK)
    unrestricted = scripted.prompt
    scripted.respond(True, **fields, **QUICK)
    assert scripted.prompt == unrestricted

    calls = {name: json_call(name, {}) for name in ("f", "g", "n.h")}
    replies = calls | {"shell": json_call("shell", {"commands": ["ls"]}), "both": f"{calls['f']}\n{calls['g']}"}
    prompter, prepared = scripted.llm.prompter, scripted.prepared
    assert [name for name, reply in replies.items() if allows(prompter, prepared, reply)] == ["f", "n.h", "shell"]
    assert allows(prompter, prepared, "Yes.") == (mode == "auto")
    assert "allows shell" in scripted.refusal(RESPONSES, fields | {"tools": [function("f"), namespace]})
