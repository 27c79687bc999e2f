"""Fine-tune a chat model with TRL: python examples/with_trl.py results/chats HuggingFaceTB/SmolLM2-135M-Instruct

The dataset may be packed or padded. Its config decides that, and the lengths and the loss mask, in place of SFTConfig.
"""

import sys

import torch
from trl import SFTConfig, SFTTrainer

from pipeline import ShardDataset
from pipeline.huggingface import ShardTrainerMixin


class ChatTrainer(ShardTrainerMixin, SFTTrainer):
    pass


folder, name = sys.argv[1:]
arguments = SFTConfig("chat", gradient_accumulation_steps=4, bf16=torch.cuda.is_available(), logging_strategy="epoch")
ChatTrainer(name, arguments, train_dataset=ShardDataset(folder)).train()
