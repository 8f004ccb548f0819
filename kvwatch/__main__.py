"""The entry point. It also runs in an engine's environment, which lacks the agent's libraries."""

import sys
from typing import NoReturn


def main() -> NoReturn:
    try:
        from kvwatch.cli.main import main as run

        run()
    except ModuleNotFoundError as error:
        print(
            f"kvwatch: {error.name} is missing. After `pip install --no-deps` only the hooks work;"
            " install the commands into an environment of their own.",
            file=sys.stderr,
        )
        sys.exit(2)


if __name__ == "__main__":
    main()
