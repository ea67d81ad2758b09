"""Sends points, attempt reports and background saves, so that the caller does not wait.

A background save takes this path:

- `Outbox.submit` appends a `SaveEntry`, which holds a copy of the tree, to a `Writer`'s inbox.

- The `Dispatcher` thread moves the entry to its trial's `TrialQueue`, which works out when the
  entries that must precede it have been sent.

- `SaveKeeper.next_to_send` picks the save, and the saves `Worker` of the `Link` calls
  `SaveEntry.send`, which uploads and commits it.

- `SaveKeeper.note_sent` frees the copy and completes the future. If the server is unreachable or
  refuses the save, `SaveKeeper.tend` writes it to the spool, to be sent from there.

"The outbox" in `docs/architecture.md` describes the design.
"""
