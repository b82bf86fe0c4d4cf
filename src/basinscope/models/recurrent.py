"""A recurrent language model."""

from torch import Tensor, nn

from basinscope.models.layers import check_sizes, scaled


class NextTokenLSTM(nn.Module):
    """Embedding, LSTM and a linear head. Each window starts from a zero state."""

    def __init__(self, vocabulary: int, units: int, layers: int, dropout: float, tied: bool):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, units)
        between_layers = dropout if layers > 1 else 0.0
        self.lstm = nn.LSTM(units, units, layers, batch_first=True, dropout=between_layers)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(units, vocabulary)
        if tied:
            # The head's small weights suit both roles; the embedding's would give huge logits.
            self.embedding.weight = self.head.weight

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.lstm(self.dropout(self.embedding(tokens)))
        return self.head(self.dropout(states)).transpose(1, 2)


def lstm(
    vocabulary: int,
    *,
    width: float = 1.0,
    layers: int = 2,
    dropout: float = 0.0,
    tied: bool = False,
) -> nn.Module:
    """An LSTM that predicts the next token, with 200 units a layer, times `width`.

    It maps tokens (batch, time) to logits (batch, vocabulary, time), the order that
    `cross_entropy` expects. `tied` makes the embedding and the head one matrix.
    """
    check_sizes(width, dropout, vocabulary=vocabulary, layers=layers)
    return NextTokenLSTM(vocabulary, scaled(200, width), layers, dropout, tied)
