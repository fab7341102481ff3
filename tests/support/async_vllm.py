"""vLLM's server with asynchronous scheduling, the default on a GPU, which its CPU platform turns off.

Runs in vLLM's environment. The engine's process imports this module again, and so gets the change too.
"""

import runpy

from vllm.platforms.cpu import CpuPlatform

adapt_to_cpu = CpuPlatform.check_and_update_config.__func__


def adapt_and_stay_asynchronous(platform, config):
    adapt_to_cpu(platform, config)
    config.scheduler_config.async_scheduling = True


CpuPlatform.check_and_update_config = classmethod(adapt_and_stay_asynchronous)

if __name__ == "__main__":
    runpy.run_module("vllm.entrypoints.launchers.api_server.entry", run_name="__main__")
