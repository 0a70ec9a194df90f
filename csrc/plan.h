// A model as a flat list of kernel calls over numbered buffers: recorded once, replayed for each step.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "batch.h"
#include "sampling.h"
#include "storage.h"

namespace treadle {

// What is bound at run time.
struct Step {
  const Batch& batch;
  std::vector<std::shared_ptr<Cache>> caches;
  Sampling* sampling;  // if null, whole rows go to `logits`
  float* logits;
  std::function<void()> poll;  // called now and then between kernels; may throw to end the step
};

struct Profile {
  std::map<std::string, double> seconds;    // by kind of work, since the plan was made
  std::map<std::string, int> fewest_items;  // that a call of each kind offered the threads in the last step
};

class Plan {
 public:
  explicit Plan(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  int add_buffer(int width);
  void embed(std::shared_ptr<Matrix> table, bool by_position, int output);
  void add_norm(int input, std::optional<int> residual, std::shared_ptr<Vector> weight, std::shared_ptr<Vector> bias,
                float epsilon, bool centered, int output, int sum);
  void linear(int input, std::shared_ptr<Matrix> matrix, std::shared_ptr<Vector> bias, Activation activation,
              int output);
  void rotation(std::vector<float> frequencies, float magnitude, int output);
  void attention(int qkv, std::optional<int> rotation, int cache, int heads, float scale, int output);
  // The calls from here on make the head. It runs on the batch's logit rows, a bounded number at a time.
  void take_rows(int input, int output);
  void sample(int logits);

  int logit_width() const { return logit_width_; }
  void run(const Step& step);
  Profile profile();

 private:
  enum Kind { kMatmul, kAttention, kSmallOps, kSampling, kNumKinds };
  struct Buffer {
    int width;
    Pages pages;
  };
  // The rows that a call works on: the batch's in the body, a slice of the logit rows in the head.
  struct Rows {
    int first, count;
  };
  using Call = std::function<void(const Step&, Rows)>;

  int width(int buffer) const;
  RowsView view(int buffer) const { return {buffers_[buffer].pages.data<float>(), buffers_[buffer].width}; }
  void record(std::initializer_list<int> buffers, Call call);
  float* thread_scratch(size_t floats_each);
  template <class Work>
  void parallel(Kind kind, int num_items, const Work& work);
  template <class Work>
  void for_rows(int count, const Work& work);

  std::shared_ptr<Device> device_;
  std::vector<Buffer> buffers_;
  std::vector<Call> body_, head_;
  std::vector<int> body_buffers_, head_buffers_;
  bool recording_head_ = false;
  int logit_width_ = 0;
  Pages staged_, queries_, partials_, scratch_;
  double seconds_[kNumKinds] = {}, seconds_waiting_ = 0;
  int fewest_items_[kNumKinds] = {};
  std::atomic<bool> in_use_{false};
};

}  // namespace treadle
