"""Imported only when the package of the same name, which Python prefers, has been deleted.

Both distributions hold that package, and only shardserve-client holds this file.
"""

raise ImportError(
    "shardserve-client has lost its files: shardserve held them too, and uninstalling it removed "
    "them. To repair it, repeat the `pip install` of shardserve-client, adding "
    "`--force-reinstall --no-deps`."
)
