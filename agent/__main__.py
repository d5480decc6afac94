"""The entry point for `python -m agent`."""

from agent.cli import main

if __name__ == "__main__":
    main()
