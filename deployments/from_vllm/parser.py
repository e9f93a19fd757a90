"""A command-line parser that takes the forms which `vllm serve` does."""

import argparse
import json
import sys
from collections.abc import Container, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

import yaml  # type: ignore[import-untyped]

from deployments.from_vllm import flags
from deployments.from_vllm.settings import json_or_text, key_of


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def spellings_of(key: str) -> list[str]:
    return [flag_of(key), *filter(None, [flags.SHORT_FLAGS.get(key)])]


class ServeParser(argparse.ArgumentParser):
    """Its result has only what was given. `Config.parse` judges the values."""

    def __init__(self, skipped_in_file: Container[str] = (), **options: Any) -> None:
        self._skipped_in_file = skipped_in_file
        # A command may have a flag of its own in place of one that the others lack.
        options |= {"conflict_handler": "resolve", "allow_abbrev": False}
        super().__init__(argument_default=argparse.SUPPRESS, **options)
        self.add_argument("--model", dest="model_flag", metavar="MODEL", help="In place of MODEL.")
        self.add_argument("--config", metavar="FILE", help="Settings in YAML. A flag overrides it.")
        for key in flags.NAMES:
            names = spellings_of(key)
            self.add_argument(*names, dest=key_of(key), help=argparse.SUPPRESS, **_form_of(key))

    def error(self, message: str) -> NoReturn:
        """Without the usage, which would bury the message under a page of flags."""
        self.exit(2, f"rayloom: {message}\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = self._respelled(sys.argv[1:] if args is None else args)
        options, unknown = super().parse_known_args(words, namespace)
        if unknown:
            self._refuse(unknown)
        given = vars(options)
        named = given.pop("model_flag", None)
        if named and given.setdefault("model", named) != named:
            self.error(f"two models were given: {given['model']!r} and {named!r}")
        from_file = self._read_file(given.pop("config")) if "config" in given else {}
        settings = from_file | given
        # In `--served-model-name NAME MODEL`, the flag has taken both words.
        if "model" not in settings and len(given.get("served_model_name", ())) > 1:
            settings["model"] = given["served_model_name"].pop()
        return argparse.Namespace(**settings), []

    def _respelled(self, words: Iterable[str]) -> list[str]:
        """With dashes in names, no true or false after a switch, and dotted flags as JSON."""
        plain: list[str] = []
        objects: dict[str, dict[str, Any]] = {}
        rest = list(words)[::-1]
        while rest:
            word = rest.pop()
            name, equals, value = word.partition("=")
            flag, *path = name.split(".")
            flag = flag.replace("_", "-")
            if (action := self._option_string_actions.get(flag)) is None:
                plain.append(word)
                continue
            following = value if equals else rest[-1] if rest else ""
            is_switch = isinstance(action, argparse.BooleanOptionalAction)
            sets_a_switch = is_switch and following.lower() in ("true", "false")
            if not (path or sets_a_switch):
                plain.append(flag + equals + value)
                continue
            if not equals:
                if not rest or following.startswith("--"):
                    self.error(f"argument {name}: expected one argument")
                rest.pop()
            if path:
                _set_field(objects.setdefault(flag, {}), path, following)
            else:
                is_on = (following.lower() == "true") != flag.startswith("--no-")
                plain.append(flag_of(action.dest if is_on else f"no_{action.dest}"))
        return [*plain, *(f"{flag}={json.dumps(fields)}" for flag, fields in objects.items())]

    def _refuse(self, unknown: list[str]) -> NoReturn:
        flag = next((word.partition("=")[0] for word in unknown if word.startswith("-")), None)
        if flag is None:
            self.error(f"unexpected argument {unknown[0]!r}")
        guesses = get_close_matches(flag, self._option_string_actions, n=1, cutoff=0.75)
        hint = f" (did you mean {guesses[0]}?)" if guesses else ""
        self.error(f"unknown flag {flag}{hint}")

    def _read_file(self, path: str) -> dict[str, Any]:
        try:
            settings = yaml.safe_load(Path(path).read_bytes()) or {}
        except (OSError, yaml.YAMLError) as error:
            self.error(f"cannot read --config: {' '.join(str(error).split())}")
        if not isinstance(settings, dict) or "applications" in settings:
            self.error("--config takes lines of `key: value`; a Serve config is for `serve run`")
        keyed = {key_of(name): value for name, value in settings.items()}
        return {key: value for key, value in keyed.items() if key not in self._skipped_in_file}


def _form_of(key: str) -> dict[str, Any]:
    usual = flags.LACKING[key].harmless_values[0] if key in flags.LACKING else None
    if isinstance(usual, bool):
        return {"action": argparse.BooleanOptionalAction}
    return {"nargs": "+"} if isinstance(usual, list) else {}


def _set_field(fields: dict[str, Any], path: list[str], text: str) -> None:
    """`--flag.a.b 1` gives {"a": {"b": 1}}, and `--flag.a+ x,y` adds to the list under "a"."""
    *parents, name = path
    for parent in parents:
        if not isinstance(fields.get(parent), dict):
            fields[parent] = {}
        fields = fields[parent]
    if name.endswith("+"):
        earlier = fields.get(name[:-1])
        fields[name[:-1]] = (earlier if isinstance(earlier, list) else []) + text.split(",")
    else:
        fields[name] = json_or_text(text)
