# Installs PyTorch 2.9.1 with the plugin. An easystack can hold no variables, so its paths start from this folder:
#     cd "$(eb-pytorch path easyconfigs)" && eb --easystack PyTorch-2.9.1.yml --robot
easyconfigs:
  - PyTorch-2.9.1-foss-2024a.eb:
      options:
        include-easyblocks: ../easyblocks/pytorch.py
        hooks: site_hooks.py
        # The plugin keeps within the job's CPUs and memory, so eb's cap of 16 is not needed.
        max-parallel: 256
