import datetime

import launching
import simdev
import torch
import torch.distributed as dist

from rank_cases import every_case

if not torch.accelerator.is_available():
    simdev.register()
cases = every_case()
torch.compiler.set_stance("force_eager")  # bitsandbytes compiles for minutes.
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=40))
launching.run_cases(cases)
