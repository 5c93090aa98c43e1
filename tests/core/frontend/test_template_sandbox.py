"""Chat templates run as in Transformers, and can reach no more than there."""

import pytest
from jinja2 import TemplateError
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.chat_template_utils import _compile_jinja_template

from xllm.frontend.text.template_sandbox import compile_template
from xllm.frontend.text.tokenizer import BYTE_ALPHABET

VALUES = {"m": {"b": "<é>", "a": [1, None]}}


@pytest.mark.parametrize(
    "source",
    [
        "{{ m | tojson }} {{ m | tojson(indent=1, sort_keys=true) }} {{ m | tojson(true) }}",
        "{{ m | tojson(separators=(',', ':')) }}",
        "{% set x = 1 %}\n  {% generation %}\n{% set x = 2 %}{{ x }}\n{% endgeneration %}{{ x }}",
        "{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}",
        "{% set n = namespace({'a': 1}, self=2) %}{% set n.a = n.a + n.self %}{{ n.a }}",
        "{{ dict(m, c=1) }} {{ dict.fromkeys('aba') }}",
        "{{ strftime_now('%Y') }} {{ strftime_now(format='%Y') }}",
    ],
)
def test_a_template_renders_as_in_transformers(source):
    expected = _compile_jinja_template(source).render(VALUES)

    assert compile_template(source).render(VALUES) == expected


def test_a_template_gets_the_same_names_as_in_transformers():
    ours = compile_template("").environment
    theirs = _compile_jinja_template("").environment

    assert ours.globals.keys() == theirs.globals.keys()
    assert ours.filters.keys() == theirs.filters.keys()


@pytest.mark.parametrize(
    "source",
    [
        "{{ raise_exception('no') }}",
        "{{ m.clear() }}",
        "{{ dict.clear(m) }}",
        "{{ m.__class__.__name__ }}",
        "{{ namespace(_private=1) }}",
        "{% set n = namespace() %}{% set n._private = 1 %}",
    ],
)
def test_a_template_is_refused(source):
    with pytest.raises(TemplateError):
        compile_template(source).render(VALUES)


def test_the_byte_alphabet_is_that_of_transformers():
    assert {byte: character for character, byte in BYTE_ALPHABET.items()} == bytes_to_unicode()
