"""Command-line parsers that take the forms which vLLM's do."""

import argparse
import json
import sys
from collections.abc import Container, Iterable
from datetime import date
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

import yaml

from deployments.from_vllm import flags
from deployments.from_vllm.settings import by_key, key_of, with_field


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def spellings_of(key: str) -> list[str]:
    return [flag_of(key), *filter(None, [flags.SHORT_FLAGS.get(key)])]


class FlagParser(argparse.ArgumentParser):
    """Takes each spelling of a flag, for any command."""

    def error(self, message: str) -> NoReturn:
        """Leaves out the usage, which would bury the message under a page of flags."""
        self.exit(2, f"rayloom: {message}\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        return self._parse(args, namespace, {}), []

    def _parse(self, args: Any, namespace: Any, earlier: dict[str, Any]) -> Any:
        """A dotted flag sets a field of the object that `earlier` has for it."""
        words = self._respelled(sys.argv[1:] if args is None else args, dict(earlier))
        options, unknown = super().parse_known_args(words, namespace)
        if unknown:
            self._refuse(unknown)
        return options

    def _respelled(self, words: Iterable[str], values: dict[str, Any]) -> list[str]:
        """Puts dashes in names, drops true or false after a switch, and joins dotted flags."""
        plain: list[str] = []
        dotted: dict[str, str] = {}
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
                values[action.dest] = following
                dotted.pop(action.dest, None)
                continue
            if not equals:
                if not rest or following.startswith("--"):
                    self.error(f"argument {name}: expected one argument")
                rest.pop()
            if path:
                values[action.dest] = with_field(values.get(action.dest), path, following)
                dotted[action.dest] = f"{flag}={json.dumps(values[action.dest], default=str)}"
            else:
                is_on = (following.lower() == "true") != flag.startswith("--no-")
                plain.append(flag_of(action.dest if is_on else f"no_{action.dest}"))
        return [*plain, *dotted.values()]

    def _refuse(self, unknown: list[str]) -> NoReturn:
        flag = next((word.partition("=")[0] for word in unknown if word.startswith("-")), None)
        if flag is None:
            self.error(f"unexpected argument {unknown[0]!r}")
        guesses = get_close_matches(flag, self._option_string_actions, n=1, cutoff=0.75)
        hint = f" (did you mean {guesses[0]}?)" if guesses else ""
        self.error(f"unknown flag {flag}{hint}")


class ServeParser(FlagParser):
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

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        file = getattr(self._parse(args, None, {}), "config", None)
        from_file = {} if file is None else self._read_file(file)
        given = vars(self._parse(args, namespace, from_file))
        given.pop("config", None)
        named = given.pop("model_flag", None)
        if named and given.setdefault("model", named) != named:
            self.error(f"two models were given: {given['model']!r} and {named!r}")
        settings = from_file | given
        # In `--served-model-name NAME MODEL`, the flag has taken both words.
        if "model" not in settings and len(given.get("served_model_name", ())) > 1:
            settings["model"] = given["served_model_name"].pop()
        return argparse.Namespace(**settings), []

    def _read_file(self, path: str) -> dict[str, Any]:
        try:
            settings = yaml.safe_load(Path(path).read_bytes()) or {}
        except (OSError, yaml.YAMLError) as error:
            self.error(f"cannot read --config: {' '.join(str(error).split())}")
        if not isinstance(settings, dict) or "applications" in settings:
            self.error("--config takes lines of `key: value`; a Serve config is for `serve run`")
        return {
            key: self._as_after_its_flag(key, value)
            for key, value in by_key(settings).items()
            # An empty list of keys is a mistake in a script, and must not open the server.
            if key not in self._skipped_in_file and (value != [] or key == "api_key")
        }

    def _as_after_its_flag(self, key: str, value: Any) -> Any:
        """vLLM makes words of a file's values, so a name or a revision may look like a number."""
        action = self._option_string_actions.get(flag_of(key))
        if isinstance(value, list):
            return [self._as_after_its_flag(key, one) if _is_number(one) else one for one in value]
        if action and action.nargs == "+" and isinstance(value, dict):
            return [value]
        return str(value) if _is_number(value) and not (action and action.type) else value


def _is_number(value: Any) -> bool:
    """YAML reads a date as one too."""
    return type(value) in (int, float, date)


def _form_of(key: str) -> dict[str, Any]:
    usual = flags.LACKING[key].harmless_values[0] if key in flags.LACKING else None
    if isinstance(usual, bool):
        return {"action": argparse.BooleanOptionalAction}
    return {"nargs": "+"} if isinstance(usual, list) else {}
