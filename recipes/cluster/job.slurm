#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8
#SBATCH --time=04:00:00 --signal=USR1@120 --requeue --open-mode=append

# Lightning's requeue saves hpc_ckpt_N.ckpt, which `--ckpt_path last` alone would overlook.
newest=$(ls -t runs/job/last.ckpt runs/job/hpc_ckpt_*.ckpt 2>/dev/null | head -n 1)
srun --kill-on-bad-exit=1 lightning-noisy fit --config recipes/cluster/job.yaml --ckpt_path "${newest:-last}"
