// A LoRA adapter: low-rank updates of some of a model's matrices, which stay apart from those.
#pragma once

#include <map>

#include "storage.h"

namespace treadle {

// One matrix's update, in the layout of LowRankView.
class LowRank {
 public:
  // `reducing` is [rank][input] and `expanding` is [row][rank], for a matrix of this shape.
  LowRank(const MatrixView& shape, std::span<const float> reducing, std::span<const float> expanding, bool as_bf16);
  LowRank(const LowRank&) = delete;

  const LowRankView& view() const { return view_; }
  size_t num_bytes() const { return reducing_.size() + expanding_.size(); }
  // What an input of 1 at this index, and of zeros elsewhere, is reduced to.
  void read_column(int input, float* reduced) const;

 private:
  std::vector<std::byte> reducing_, expanding_;
  std::vector<StripRanks> strips_;
  LowRankView view_;
};

// A tied embedding is one matrix that is used in both ways, and an adapter may update either.
enum class MatrixUse { product, lookup };

class Adapter {
 public:
  Adapter() = default;
  Adapter(const Adapter&) = delete;

  // For a lookup, the inputs are the table's rows and the outputs its columns.
  void add(std::shared_ptr<Matrix> matrix, MatrixUse use, std::span<const float> reducing,
           std::span<const float> expanding, bool as_bf16);
  // Null if the adapter leaves the matrix as it is.
  const LowRank* find(const Matrix& matrix, MatrixUse use) const;
  size_t num_bytes() const;

 private:
  std::map<std::pair<const Matrix*, MatrixUse>, LowRank> updates_;
  std::vector<std::shared_ptr<Matrix>> matrices_;  // so that no other matrix gets one of their addresses
};

}  // namespace treadle
