"""This package averages gradients for `make_ddp`, with hooks on the parameters and no wrapper.

    backward()          a hook on each parameter notes that its gradient is ready
      | every 25 MiB    the ranks agree on what is ready in all of them, and start its all-reduce
      | at its end      they agree on the rest, average that, and take rank 0's buffers
    optimizer.step()    they compare their settings, and samples of their weights

No all-reduce starts before all ranks have agreed on its contents. So ranks may use different
parameters in any order, and a rank that is out of step gets an error in place of a hang.

    averager       follows backward passes and optimizer steps; start here
    backward       averages the gradients of one backward pass
    tracking       knows which modules and parameters are averaged
    agreement      exchanges the ranks' reports, on the CPU
    buckets        runs the all-reduces
    buffers        broadcasts rank 0's buffers
    checks         finds the mistakes that would let the ranks' weights differ
    same_batches   warns if all ranks train on the same data

Runs in: any rank, whoever started it. On a GPU, the hooks run in autograd's thread.
May import: _system, and the basics.
"""
