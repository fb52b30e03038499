"""The parser of one subcommand, which reads flags in all the ways that vLLM's does."""

import argparse
import difflib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

from lockstep.cli.actions import IgnoreAction, JsonAction
from lockstep.cli.config_file import Entry, read_config_file
from lockstep.cli.values import origins, url_paths
from lockstep.cli.vllm_flags import OTHER_NAMES, REFUSED

# A flag, any dotted keys into its JSON, and any value after an equals sign.
FLAG_PATTERN = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[\w-]+)*\+?)(?:=(.*))?", re.DOTALL)
# Flags that make the same choice. Either one on the command line overrules both in the file.
SAME_CHOICE = {"speculative_config": "speculative"}


class _Flag(NamedTuple):
    """A flag as it was given, under the name that the parser knows it by."""

    name: str
    keys: list[str]
    value: str | None


class ShortErrorParser(argparse.ArgumentParser):
    """Prints an error without the usage, whose many lines would bury it."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


class CommandParser(ShortErrorParser):
    """Also takes underscores, vLLM's other names, dotted keys into JSON, and --config."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        if "--config" not in self._option_string_actions:  # The command runs no model.
            return super().parse_known_args(args, namespace)
        try:
            words, flags = self._respell(args)
            files = [flag.value for flag in flags if flag.name == "--config"]
            if len(files) > 1:
                raise argparse.ArgumentTypeError("--config can be given only once")
            if files and files[0] is not None:
                namespace = self._parse_file(files[0], flags)
            return super().parse_known_args(words, namespace)
        except argparse.ArgumentTypeError as error:
            self.error(str(error))

    def _respell(self, args: Iterable[str]) -> tuple[list[str], list[_Flag]]:
        """Return the words as argparse takes them, and the flags among them.

        This raises one error for all the flags that are refused or unknown.
        """
        words, flags = [], []
        problems: list[str] = []
        remaining = iter(args)
        for word in remaining:
            flag = _split_flag(word)
            if word == "--":
                words += [word, *remaining]
            elif flag and flag.name in self._option_string_actions:
                if flag.value is None and (flag.keys or flag.name == "--config"):
                    flag = flag._replace(value=next(remaining, None))
                words.append(self._word(flag))
                flags.append(flag)
            elif flag and flag.name.startswith("--") and (" " not in word or flag.name in REFUSED):
                problems += self._problems_with(flag.name)
            else:
                words.append(word)
        if problems:
            raise argparse.ArgumentTypeError("\n".join(dict.fromkeys(problems)))
        return words, flags

    def _problems_with(self, name: str) -> Iterator[str]:
        """Say what to do about a flag that the parser lacks, unless it only turns something off."""
        if name in REFUSED:
            yield f"{name} is not supported. {REFUSED[name]}"
        elif name.replace("--no-", "--", 1) not in REFUSED:
            similar = difflib.get_close_matches(name, self._option_string_actions, 1, cutoff=0.8)
            advice = f"Did you mean {similar[0]}?" if similar else "Leave it out, or see --help."
            yield f"{name} is not a flag of `{self.prog}`. {advice}"

    def _word(self, flag: _Flag) -> str:
        """Return a flag as one word. Dotted keys become a JSON object."""
        if not flag.keys:
            return flag.name if flag.value is None else f"{flag.name}={flag.value}"
        dotted = ".".join([flag.name, *flag.keys])
        if not isinstance(self._option_string_actions[flag.name], JsonAction | IgnoreAction):
            raise argparse.ArgumentTypeError(f"{dotted}: {flag.name} does not take JSON")
        if flag.value is None:
            raise argparse.ArgumentTypeError(f"{dotted} needs a value")
        value = flag.value.split(",") if dotted.endswith("+") else _json_or_text(flag.value)
        for key in reversed(flag.keys):
            value = {key: value}
        return f"{flag.name}={json.dumps(value)}"

    def _parse_file(self, name: str, given: list[_Flag]) -> argparse.Namespace:
        """Return the file's settings, without those that the flags in `given` replace."""
        replaced = {self._choice_made_by(flag.name) for flag in given if not flag.keys}
        namespace = argparse.Namespace()
        for entry in read_config_file(name):
            self.exit_on_error = False
            try:
                words, flags = self._respell(self._entry_words(entry))
                if flags and self._choice_made_by(flags[0].name) not in replaced:
                    super().parse_known_args(words, namespace)
            except (argparse.ArgumentError, argparse.ArgumentTypeError) as error:
                raise argparse.ArgumentTypeError(f"{name}, line {entry.line}: {error}") from None
            finally:
                self.exit_on_error = True
        return namespace

    def _choice_made_by(self, name: str) -> str:
        dest = self._option_string_actions[name].dest
        return SAME_CHOICE.get(dest, dest)

    def _entry_words(self, entry: Entry) -> list[str]:
        """Return the words that say on a command line what an entry says in the file."""
        word = f"--{entry.key.removeprefix('--')}"
        flag = _split_flag(word)
        if not flag or flag.value is not None or flag.name in ("--config", "--help"):
            raise argparse.ArgumentTypeError(f"{entry.key!r} cannot be set in this file")
        action = self._option_string_actions.get(flag.name)
        if action is None:
            return [] if entry.truth is False and flag.name in REFUSED else [word]
        if action.nargs == 0:
            if entry.truth is None:
                raise argparse.ArgumentTypeError(f"{entry.key} must be true or false")
            opposites = [other for other in action.option_strings if other != flag.name]
            return [flag.name] if entry.truth else opposites
        if entry.items is None or flag.keys or action.type in (origins, url_paths):
            return [f"{word}={entry.text}"]
        if isinstance(action, argparse._AppendAction):
            return [f"{word}={item}" for item in entry.items]
        if action.nargs == "+":
            return [word, *entry.items]
        if isinstance(action, JsonAction | IgnoreAction):
            return [f"{word}={entry.text}"]
        raise argparse.ArgumentTypeError(f"{entry.key} takes one value, not a list")


def _split_flag(word: str) -> _Flag | None:
    """Return the flag that a word names, or None if it does not look like one."""
    match = FLAG_PATTERN.fullmatch(re.sub(r"^-O(\d)$", r"-O=\1", word))
    if not match or match[2] == "+":
        return None
    name = match[1].replace("_", "-")
    name, *keys = (OTHER_NAMES.get(name, name) + match[2]).split(".")
    return _Flag(name, keys, match[3])


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text
