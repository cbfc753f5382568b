// A step's recurrent state, read and written in place in the pool's pages. See kernels/state.py.
#pragma once

#include <cstdint>

#include "interface.h"

namespace kvgrove {

// The state of one recurrent operation.
class LayerState {
 public:
  LayerState(const StateBatch& batch, int layer) : batch_(batch), place_(batch.places[layer]) {}

  int sequences() const { return batch_.sequences; }
  int units() const { return place_.units; }
  int unit_floats() const { return place_.unit_floats; }

  int first_row(int sequence) const { return batch_.query_starts[sequence]; }
  int stop_row(int sequence) const { return batch_.query_starts[sequence + 1]; }
  // The rows from here on are a draft, which must not reach the sequence's pages.
  int commit_stop(int sequence) const { return batch_.commit_stops[sequence]; }
  bool is_fresh(int sequence) const { return batch_.is_fresh[sequence]; }

  float* unit(int sequence, int index) const { return unit_in(batch_.tables, sequence, index); }

  // Calls visit(stop, unit) for each copy that must get the state after the rows before `stop`.
  template <class Visit>
  void each_save(int sequence, int index, Visit visit) const {
    for (int save = batch_.save_starts[sequence]; save < batch_.save_starts[sequence + 1]; ++save) {
      visit(batch_.save_stops[save], unit_in(batch_.save_tables, save, index));
    }
  }

 private:
  float* unit_in(const int32_t* tables, int64_t table, int index) const {
    const int unit = place_.first_unit + index;
    const int64_t page = tables[table * batch_.table_width + unit / place_.units_per_page];
    return batch_.memory + page * batch_.page_stride +
           int64_t(unit % place_.units_per_page) * place_.unit_floats;
  }

  const StateBatch& batch_;
  const StatePlace place_;
};

}  // namespace kvgrove
