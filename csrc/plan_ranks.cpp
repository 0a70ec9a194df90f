// The calls that move rows between ranks and between pipeline stages.
#include <algorithm>

#include "plan.h"
#include "require.h"

namespace treadle {

// Shows this rank's rows to the others, and calls read(the rows of every rank) while all stay unchanged.
template <class Read>
void Plan::read_from_team(RowsView own, int count, const Read& read) {
  const auto count_as_waiting = [&](const auto& wait) {
    const auto start = Clock::now();
    wait();
    seconds_waiting_ += std::chrono::duration<double>(Clock::now() - start).count();
  };
  std::span<const Team::SharedRows> all_shared;
  count_as_waiting([&] { all_shared = team_->exchange(rank_, {own, count}); });
  read(all_shared);
  count_as_waiting([&] { team_->barrier(); });
}

void Plan::all_reduce(int input, int output) {
  require(team_ && input != output && width(input) == width(output), "an all-reduce needs a team and two like buffers");
  record({input, output}, [=, this](const Step&, Rows rows) {
    read_from_team(view(input), rows.count, [&](std::span<const Team::SharedRows> all_shared) {
      for (const Team::SharedRows& shared : all_shared)
        require(shared.rows.width == width(output), "the ranks' rows differ");
      // Every rank adds in the order of the ranks, so all get the same bits.
      for_rows(rows.count, [&](int row) {
        float* sum = view(output)[row];
        float* end = std::copy_n(all_shared[0].rows[row], view(output).stride(), sum);
        for (const Team::SharedRows& shared : all_shared.subspan(1))
          std::transform(sum, end, shared.rows[row], sum, std::plus());
      });
    });
  });
}

void Plan::gather(int input, std::optional<int> output) {
  require(team_ && input != output && width(input) <= width(output.value_or(input)), "a gather does not fit");
  record({input, output.value_or(input)}, [=, this](const Step&, Rows rows) {
    read_from_team(view(input), rows.count, [&](std::span<const Team::SharedRows> all_shared) {
      if (!output) return;
      int64_t total = 0;
      for (const Team::SharedRows& shared : all_shared) total += shared.rows.width;
      require(total == width(*output), "the ranks' columns do not add up");
      for_rows(rows.count, [&](int row) {
        float* next = view(*output)[row];
        for (const Team::SharedRows& shared : all_shared) next = std::copy_n(shared.rows[row], shared.rows.width, next);
      });
    });
  });
}

void Plan::hand_over(int part, int buffer, bool sending) {
  const int size = width(buffer);
  require(recording_ == kBody && part >= 0, "only the body hands rows over");
  record({buffer}, [=, this](const Step& step, Rows rows) {
    const size_t part_size = size_t(rows.count) * size;
    require(size_t(part) < step.handover.size() / part_size, "the rows that pass between stages have no room");
    for_rows(rows.count, [&](int row) {
      float* passed = step.handover.data() + part * part_size + size_t(row) * size;
      if (sending)
        std::copy_n(view(buffer)[row], size, passed);
      else
        std::copy_n(passed, size, view(buffer)[row]);
    });
  });
}

}  // namespace treadle
