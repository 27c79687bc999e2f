"""Train a small CTC model, with speed perturbation and SpecAugment.

prepad build examples/speech_recognizer.yaml
python examples/speech_recognizer.py results/speech
"""

import sys

import torch
from torch import nn
from torch.nn.functional import ctc_loss

from pipeline import ShardLoader
from pipeline.transforms import spec_augment


class Recognizer(nn.Module):
    def __init__(self, mel_bins, vocabulary_size, size=128):
        super().__init__()
        layers = [nn.Conv1d(mel_bins, size, 4, stride=4), nn.GELU()]
        for _ in range(2):
            layers += [nn.Conv1d(size, size, 5, padding=2), nn.GELU()]
        self.layers = nn.Sequential(*layers, nn.Conv1d(size, vocabulary_size, 1))

    def forward(self, audio_features, audio_lengths):
        """Log-probabilities as [T, B, tokens], and their lengths."""
        return self.layers(audio_features.transpose(1, 2)).permute(2, 0, 1).log_softmax(2), audio_lengths // 4


def main(folder, epochs=5):
    torch.manual_seed(0)
    loader = ShardLoader(folder, transform=spec_augment)
    model = Recognizer(80, loader.manifest.fields["text"].vocabulary.size)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for epoch in range(int(epochs)):
        losses = []
        for batch in loader:
            log_probs, lengths = model(**batch.arguments_for(model))
            loss = ctc_loss(log_probs, batch.text_ids, lengths, batch.text_lengths)  # The blank is id 0.
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
