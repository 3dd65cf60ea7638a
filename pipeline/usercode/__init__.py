"""Users' own code: loading it, telling when it has changed, and sending it to other processes.

| Question | Files |
|---|---|
| Is it the user's? | `owners.py` |
| How is it loaded? | `modules.py`, `shadowing.py` |
| What stands for it in keys? | `identity.py`, then `files.py`, `syntax.py`, `imported.py` and `live.py` |
| What does it seem to read by itself? | `texts.py`, `settings.py` |
| How does it reach workers and ranks? | `shipping.py` |
"""
