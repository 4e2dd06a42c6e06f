"""The entry point of `python -m shardserve`."""

from .cli import main

if __name__ == "__main__":
    main()
