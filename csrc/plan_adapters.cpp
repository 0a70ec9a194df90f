// What adapters add to a plan's products and lookups. A step without one does none of this.
#include "plan.h"
#include "require.h"

namespace treadle {
namespace {

// The rows in a work item of reducing. Their inputs and a strip stay in the second-level cache.
constexpr int kReducedRows = 16;

}  // namespace

const LowRank* Plan::update_for(const Step& step, Rows rows, int row, const Matrix& matrix, MatrixUse use) const {
  const Batch& batch = step.batch;
  const int index = batch.adapter_indices[rows.are_logit_rows ? batch.logit_rows[rows.first + row] : row];
  return index < 0 ? nullptr : step.adapters[index]->find(matrix, use);
}

void Plan::list_updates(const Step& step, Rows rows, const Matrix& matrix, RowsView input) {
  updates_.resize(rows.count);
  for (int row = 0; row < rows.count; ++row) {
    const LowRank* update = update_for(step, rows, row, matrix, MatrixUse::product);
    updates_[row] = {update ? &update->view() : nullptr, input[row]};
  }
}

bool Plan::has_updates() const {
  return std::ranges::any_of(updates_, [](const RowUpdate& row) { return row.update != nullptr; });
}

void Plan::reduce_rows() {
  struct Item {
    int first_row, num_rows, strip;
  };
  std::vector<Item> items;
  int most_strips = 0;
  const int count = updates_.size();
  for (int first = 0, end = 0; first < count; first = end) {
    const LowRankView* update = updates_[first].update;
    while (end < std::min(count, first + kReducedRows) && updates_[end].update == update) ++end;
    const int num_strips = update ? update->num_reducing_strips() : 0;
    for (int strip = 0; strip < num_strips; ++strip) items.push_back({first, end - first, strip});
    most_strips = std::max(most_strips, num_strips);
  }
  RowsView reduced{nullptr, most_strips * kStripSize};
  reduced_.reserve(reduced.bytes(count));
  reduced.data = reduced_.data<float>();
  for (int row = 0; row < count; ++row) updates_[row].reduced = reduced[row];
  parallel(kMatmul, items.size(), [&](int index, int) {
    const Item& item = items[index];
    device_->kernels.reduce_rank(&updates_[item.first_row], item.num_rows, item.strip);
  });
}

void Plan::add_to_lookup(const LowRank& update, int table_row, RowsView output, int row) const {
  float reduced[kMaxRank];
  update.read_column(table_row, reduced);
  const RowUpdate only_row{&update.view(), nullptr, reduced};
  for (int first = 0; first < output.width; first += kStripSize)
    device_->kernels.add_updates(&only_row, 1, first / kStripSize, output[row] + first);
}

}  // namespace treadle
