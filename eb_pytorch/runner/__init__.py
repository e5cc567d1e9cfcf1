"""Run PyTorch's test suites on the whole node, to the verdict that stock would give.

The stock easyblock starts the test command and waits for it. In that command, the shim (torch_side/) has taken the
place of PyTorch's loop over the suites. A `session` thread in eb is the other end:

    rule          which results count, as pure functions.
    dispatcher    decides what runs when. Events go in and orders come out (`events`); it has no I/O.
    file, round   the dispatcher's view of one suite, and of one try at it. A round's `ledger` has each case's state.
    node/         the executor: carries orders out through the shim, watches the processes, and makes events of that.
    supervisor    joins the two, takes over kept results (`reuse`), and tells the `listeners`.
    stock_watcher records PyTorch's own loop from outside, where ours does not run.

Only the session's thread touches any of these. eb's thread gets one `result` when the command has ended.
"""
