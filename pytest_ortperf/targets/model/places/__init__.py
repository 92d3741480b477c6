"""The places that a model may be fetched from. archive.py says in which order they are tried.

cache.py     this machine's cache, by digest
in_git.py    git history and Git LFS
store.py     the team's store
hub.py       the Hugging Face hub
web.py       any other address
"""
