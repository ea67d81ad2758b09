"""What is sent behind the caller: points, an attempt's reports, and background saves.

"The outbox" in `docs/architecture.md` follows a background save through these modules.
"""
