"""Run PyTorch's test suites on the whole node, to the verdict that stock would give.

The stock easyblock starts the test command and waits for it. In that command, the shim (torch_side/) has taken the
place of PyTorch's loop over the suites. A `session` thread in eb is the other end:

    dispatcher    decides. Events go in and orders come out (`events`); it has no I/O and is handed its clock.
    policy        the rules for what follows from an attempt, as pure functions.
    node/         the executor: carries orders out through the shim, watches the processes, and makes events of that.
    supervisor    joins the two, and tells the `listeners`: the record, the terminal, the `evidence` of failures, and
                  the `kept` results, from which a later run can `resume`.
    stock_watcher records PyTorch's own loop from outside, where ours does not run.

Only the session's thread touches any of these. eb's thread gets one `result` when the command has ended.
"""
