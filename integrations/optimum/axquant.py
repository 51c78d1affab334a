"""`optimum-cli axquant ...`. Optimum finds this file in its namespace package `optimum.commands.register`."""

import argparse

from optimum.commands.base import BaseOptimumCLICommand, CommandInfo


class AXQuantCommand(BaseOptimumCLICommand):
    COMMAND = CommandInfo(name="axquant", help="Quantize, inspect and measure models with axquant-hf.")

    @staticmethod
    def parse_args(parser: argparse.ArgumentParser) -> None:
        # Everything is passed on unread, so that Optimum's other commands do not wait for this package to import.
        parser.prefix_chars = "\0"
        parser._option_string_actions.clear()
        parser.add_argument("words", nargs=argparse.REMAINDER)

    def run(self) -> None:
        from axquant_hf.cli import main

        raise SystemExit(main(self.args.words))


REGISTER_COMMANDS = [AXQuantCommand]
