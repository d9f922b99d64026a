"""Chat templates: one rendering for the server, prompt files and training, and broken ones refused by name."""

import json
import shutil
from pathlib import Path

import pytest

from coppice import ConfigError
from coppice.cli import main
from coppice.text.chat import ChatRenderer
from coppice.text.prompts import read_prompts
from coppice.text.tokenizer import Tokenizer
from coppice.train.conversations import read_conversations
from tests.checkpoints import ROOT
from tests.scripted import SAVE, TEMPLATES, serving, with_tags
from tests.servers import free_port
from tests.tokenizers import source_of, transformers_tokenizer

QWEN = ("Qwen3", "Qwen3.5", "Qwen3.6")
HELLO = [{"role": "user", "content": "hi"}]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def called(arguments, **more):
    call = {"id": "c", "type": "function", "function": {"name": "save", "arguments": arguments}}
    return said("assistant", None, tool_calls=[call], **more)


# Its keys are in an unusual order, and the second tool has no parameters.
TOOLS = [
    {"type": "function", "function": {"strict": False, **dict(reversed(SAVE.items()))}},
    {"type": "function", "function": {"name": "wait"}},
]
CHATS = [
    {"messages": [said("system", "Be brief."), said("developer", "Use French."), said("user", "hi")]},
    {"messages": [*HELLO, said("assistant", "Yes?"), said("developer", "Use French."), said("user", "Go on.")]},
    {"messages": [said("user", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])]},
    {"messages": [*HELLO, called('{"path": "a"}', reasoning="Save it."), said("tool", "ok")], "tools": TOOLS},
    {"messages": [*HELLO, called('{"path": "cut'), said("tool", "no")], "tools": TOOLS},
    {"messages": [*HELLO, called(""), said("tool", "no")], "tools": TOOLS},
]


def renderer(folder, source):
    (folder / "template").write_text(source)
    return ChatRenderer(transformers_tokenizer(), str(folder / "template"))


@pytest.mark.parametrize("name", [*TEMPLATES, "Qwen3.6"])
def test_the_server_a_prompt_file_and_training_give_the_same_tokens(name, tmp_path):
    source = source_of(name)
    model = with_tags(tmp_path)
    Path(model, "chat_template.jinja").write_text(source)
    with serving(model) as (script, client):
        served = [client.post("/tokenize", json=chat).raise_for_status().json()["tokens"] for chat in CHATS]
    assert "Be brief.\n\nUse French." in script.tokenizer.decode(served[0])
    assert "Save it." in script.tokenizer.decode(served[3]) or name == "json"  # which shows no past reasoning

    answer = said("assistant", "Done.", reasoning_content="So.")
    path = tmp_path / "chats.jsonl"
    path.write_text("\n".join(json.dumps(chat | {"messages": [*chat["messages"], answer]}) for chat in CHATS))
    assert [prompt.token_ids for prompt in read_prompts(path, lambda: script.tokenizer)] == served
    last_answers = [answers[-1] for answers in read_conversations(model, [path], 9999)]
    assert [answer.tokens[: answer.prompt_length].tolist() for answer in last_answers] == served


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "is empty"),
        ("\ufeff \n\n", "is empty"),
        ("{{- if .System }}<|im_start|>system\n{{ .System }}{{ end }}{{ .Prompt }}", "Ollama"),
        ("{{- range $i, $_ := .Messages }}{{ .Content }}{{ end }}", "Ollama"),
        ('FROM qwen3\nTEMPLATE """{{ .Prompt }}"""', "Ollama"),
        ("{% for m in messages %}\n{{ m.content }}", "cut off or is not Jinja .line 2"),
        ("404: Not Found", "leaves out the user's message"),
        ("{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% endfor %}", "never opens the assistant"),
    ],
)
def test_a_broken_template_is_refused_by_name(tmp_path, source, message):
    with pytest.raises(ConfigError, match=f"chat_template {tmp_path / 'template'} .*{message}"):
        renderer(tmp_path, source)


def test_doctor_and_start_up_name_a_broken_template(tmp_path, capsys):
    model = str(ROOT / "tests/data/parity/target")
    args = {"model": model, "speculation": "off", "chat_template": "{{ .Prompt }}"}
    application = {"name": "coppice", "import_path": "serve_app.deployments:build", "args": args}
    (tmp_path / "cluster.yaml").write_text(json.dumps({"applications": [application]}))
    serve = ["serve", "--model", model, "--speculation", "off", "--chat-template", "{{ .Prompt }}"]
    for command in (["doctor", str(tmp_path / "cluster.yaml")], [*serve, "--port", str(free_port())]):
        assert main(command) != 0
        assert "chat_template is in Ollama's" in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", [*TEMPLATES, *QWEN])
def test_a_template_cut_at_any_tag_of_its_outermost_level_is_refused(name, tmp_path):
    """Such a cut leaves valid Jinja. A cut anywhere else is a syntax error."""
    source = source_of(name).rstrip()
    renderer(tmp_path, source)
    line_starts = [at for at in range(1, len(source)) if source[at - 1 : at + 1] == "\n{"]
    assert len(line_starts) > 2
    for end in [*line_starts, line_starts[-1] + 1, len(source) - 1]:
        with pytest.raises(ConfigError, match="cut off"):
            renderer(tmp_path, source[:end])


@pytest.mark.parametrize(("source", "message"), [("", "is empty"), ("{% for m in messages %}", "is cut off")])
def test_a_models_own_broken_template_is_refused_unless_it_is_replaced(tmp_path, source, message):
    model = shutil.copytree(ROOT / "tests/data/parity/target", tmp_path / "model")
    (model / "chat_template.jinja").write_text(source)
    with pytest.raises(ConfigError, match=f"the model's own chat template {message}.*set chat_template"):
        Tokenizer(str(model))
    assert Tokenizer(str(model), "{{ messages[0].content }}").chat.render(HELLO) == "hi"


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}\n\n \n", "hi"),
        ("{{ messages[0].content }} \r\n\r\n", "hi"),
        ("{{ messages[0].content }}{# end #}\t", "hi"),
        ("{{ messages[0].content }}\nAnswer: ", "hi\nAnswer: "),
        (
            "{% for m in messages %}{{ '[INST] ' ~ m.content if m.role == 'user' else m.content }}{% endfor %}",
            "[INST] hi",
        ),
    ],
)
def test_blank_space_after_the_last_tag_does_not_reach_the_prompt(tmp_path, source, text):
    assert renderer(tmp_path, source).render(HELLO) == text
    assert ChatRenderer(transformers_tokenizer(), source).render(HELLO) == text
