; What every kernel shares: the Python builtin that launches it, and memory for temporaries.
;
; A kernel is a function of one array of 64-bit slots: its status, then its arguments.

; `runtime.py` packs these. The header is followed by a kind for each argument, and a tensor's kind by
; its dtype, its rank, and a size and a stride for each dimension. A negative size or stride -n means
; "the number in slot n".
%Header = type {
  ptr,  ; the kernel
  i64,  ; its number of arguments
  i64,  ; whether it runs long enough to release the GIL
  ptr,  ; torch.Tensor
  ptr,  ; torch.nn.Parameter
  i64,  ; the offset of the handle in a Python tensor
  i64,  ; the offset of the dispatch keys in a C++ tensor
  i64   ; the dispatch keys that a tensor must not have
}

; Returns the status as a Python int: 0 when done, 1 if it did not start because an argument is not as described.
define ptr @thunder_launch(ptr %description, ptr %arguments, i64 %count) nounwind {
entry:
  %start = call ptr @PyBytes_AsString(ptr %description)
  %header = load %Header, ptr %start
  %kernel = extractvalue %Header %header, 0
  %expected_count = extractvalue %Header %header, 1
  %runs_long = extractvalue %Header %header, 2
  %first_kind = getelementptr %Header, ptr %start, i64 1
  %slot_count = add i64 %expected_count, 1
  %slots = alloca i64, i64 %slot_count
  store i64 0, ptr %slots
  %count_is_right = icmp eq i64 %count, %expected_count
  br i1 %count_is_right, label %next_argument, label %mismatch

next_argument:
  %done = phi i64 [0, %entry], [%number, %integer], [%number, %real], [%number, %tensor]
  %kind_at = phi ptr [%first_kind, %entry], [%after_kind, %integer], [%after_kind, %real], [%after_tensor, %tensor]
  %is_finished = icmp eq i64 %done, %count
  br i1 %is_finished, label %check_numbers, label %read_argument

read_argument:
  %argument_at = getelementptr ptr, ptr %arguments, i64 %done
  %argument = load ptr, ptr %argument_at
  %number = add i64 %done, 1
  %slot = getelementptr i64, ptr %slots, i64 %number
  %kind = load i64, ptr %kind_at
  %after_kind = getelementptr i64, ptr %kind_at, i64 1
  switch i64 %kind, label %tensor [i64 0, label %integer
                                   i64 1, label %real]

integer:
  %as_integer = call i64 @PyLong_AsLongLong(ptr %argument)
  store i64 %as_integer, ptr %slot
  br label %next_argument

real:
  %as_real = call double @PyFloat_AsDouble(ptr %argument)
  store double %as_real, ptr %slot
  br label %next_argument

tensor:
  %after_tensor = call ptr @read_tensor(ptr %start, ptr %argument, ptr %after_kind, ptr %slots, ptr %slot)
  %is_wrong = icmp eq ptr %after_tensor, null
  br i1 %is_wrong, label %mismatch, label %next_argument

check_numbers:
  %error = call ptr @PyErr_Occurred()
  %has_error = icmp ne ptr %error, null
  br i1 %has_error, label %raise, label %run

run:
  %keeps_gil = icmp eq i64 %runs_long, 0
  br i1 %keeps_gil, label %run_with_gil, label %run_without_gil

run_with_gil:
  call void %kernel(ptr %slots)
  br label %check_error

run_without_gil:
  %thread = call ptr @PyEval_SaveThread()
  call void %kernel(ptr %slots)
  call void @PyEval_RestoreThread(ptr %thread)
  br label %check_error

mismatch:
  store i64 1, ptr %slots
  br label %check_error

check_error:
  %earlier_error = call ptr @PyErr_Occurred()
  %had_error = icmp ne ptr %earlier_error, null
  br i1 %had_error, label %raise, label %report

report:
  %status = load i64, ptr %slots
  %result = call ptr @PyLong_FromLongLong(i64 %status)
  ret ptr %result

raise:
  ret ptr null
}

; Puts a tensor's data pointer in its slot. Returns the end of its description, or null if it does not fit that.
define internal ptr @read_tensor(ptr %start, ptr %object, ptr %expected, ptr %slots, ptr %slot) nounwind {
entry:
  %answer = alloca i64
  %sizes_at = alloca ptr
  %strides_at = alloca ptr
  %header = load %Header, ptr %start
  %tensor_type = extractvalue %Header %header, 3
  %parameter_type = extractvalue %Header %header, 4
  %handle_offset = extractvalue %Header %header, 5
  %keys_offset = extractvalue %Header %header, 6
  %forbidden_keys = extractvalue %Header %header, 7
  %handle = getelementptr i8, ptr %object, i64 %handle_offset
  %type_at = getelementptr ptr, ptr %handle, i64 -1  ; the last field of every object's header
  %type = load ptr, ptr %type_at
  %is_tensor = icmp eq ptr %type, %tensor_type
  %is_parameter = icmp eq ptr %type, %parameter_type
  %has_plain_type = or i1 %is_tensor, %is_parameter
  br i1 %has_plain_type, label %check_keys, label %wrong

check_keys:
  %implementation = load ptr, ptr %handle
  %keys_at = getelementptr i8, ptr %implementation, i64 %keys_offset
  %keys = load i64, ptr %keys_at
  %odd_keys = and i64 %keys, %forbidden_keys
  %has_plain_keys = icmp eq i64 %odd_keys, 0
  br i1 %has_plain_keys, label %check_dtype_and_rank, label %wrong

check_dtype_and_rank:
  call i32 @aoti_torch_get_dtype(ptr %handle, ptr %answer)
  %dtype = load i32, ptr %answer
  %expected_dtype = load i32, ptr %expected
  call i32 @aoti_torch_get_dim(ptr %handle, ptr %answer)
  %rank = load i64, ptr %answer
  %expected_rank_at = getelementptr i64, ptr %expected, i64 1
  %expected_rank = load i64, ptr %expected_rank_at
  call i32 @aoti_torch_get_sizes(ptr %handle, ptr %sizes_at)
  call i32 @aoti_torch_get_strides(ptr %handle, ptr %strides_at)
  %sizes = load ptr, ptr %sizes_at
  %strides = load ptr, ptr %strides_at
  %dimensions = getelementptr i64, ptr %expected, i64 2
  %dtype_fits = icmp eq i32 %dtype, %expected_dtype
  %rank_fits = icmp eq i64 %rank, %expected_rank
  %both_fit = and i1 %dtype_fits, %rank_fits
  br i1 %both_fit, label %next_dimension, label %wrong

next_dimension:
  %dim = phi i64 [0, %check_dtype_and_rank], [%following, %check_dimension]
  %dimension = getelementptr [2 x i64], ptr %dimensions, i64 %dim
  %is_finished = icmp eq i64 %dim, %rank
  br i1 %is_finished, label %fetch_data, label %check_dimension

check_dimension:
  %size_at = getelementptr i64, ptr %sizes, i64 %dim
  %stride_at = getelementptr i64, ptr %strides, i64 %dim
  %expected_stride_at = getelementptr i64, ptr %dimension, i64 1
  %size = load i64, ptr %size_at
  %stride = load i64, ptr %stride_at
  %expected_size = call i64 @expected_number(ptr %dimension, ptr %slots)
  %expected_stride = call i64 @expected_number(ptr %expected_stride_at, ptr %slots)
  %size_fits = icmp eq i64 %size, %expected_size
  %stride_is_equal = icmp eq i64 %stride, %expected_stride
  %stride_is_unused = icmp eq i64 %size, 1
  %stride_fits = or i1 %stride_is_equal, %stride_is_unused
  %dimension_fits = and i1 %size_fits, %stride_fits
  %following = add i64 %dim, 1
  br i1 %dimension_fits, label %next_dimension, label %wrong

fetch_data:
  store ptr null, ptr %slot
  call i32 @aoti_torch_get_data_ptr(ptr %handle, ptr %slot)
  %data = load ptr, ptr %slot
  %has_no_memory = icmp eq ptr %data, null
  %end = select i1 %has_no_memory, ptr null, ptr %dimension
  ret ptr %end

wrong:
  ret ptr null
}

define internal i64 @expected_number(ptr %entry_at, ptr %slots) nounwind {
entry:
  %number = load i64, ptr %entry_at
  %is_in_slot = icmp slt i64 %number, 0
  %slot_number = sub i64 0, %number
  %slot = getelementptr i64, ptr %slots, i64 %slot_number
  %source = select i1 %is_in_slot, ptr %slot, ptr %entry_at
  %result = load i64, ptr %source
  ret i64 %result
}

; Runs Python's signal handlers, with or without the GIL. Returns 0, or -1 if one has raised.
define i32 @thunder_handle_signals() nounwind {
entry:
  %state = call i32 @PyGILState_Ensure()
  %result = call i32 @PyErr_CheckSignals()
  call void @PyGILState_Release(i32 %state)
  ret i32 %result
}

; One block of memory, of at most 64 MiB, waits here between calls, because fresh pages cost more than most
; kernels. A block starts with 64 bytes that hold its capacity.
@spare_block = internal global ptr null

; Returns memory aligned to 64 bytes, or null. The size is a multiple of 64.
define ptr @thunder_borrow(i64 %size) nounwind {
entry:
  %spare = atomicrmw xchg ptr @spare_block, ptr null acq_rel
  %has_spare = icmp ne ptr %spare, null
  br i1 %has_spare, label %measure, label %allocate

measure:
  %capacity = load i64, ptr %spare
  %fits = icmp sge i64 %capacity, %size
  br i1 %fits, label %hand_out, label %allocate

allocate:
  call void @free(ptr %spare)
  %with_header = add i64 %size, 64
  %fresh = call ptr @aligned_alloc(i64 64, i64 %with_header)
  %has_failed = icmp eq ptr %fresh, null
  br i1 %has_failed, label %fail, label %label

label:
  store i64 %size, ptr %fresh
  br label %hand_out

hand_out:
  %block = phi ptr [%spare, %measure], [%fresh, %label]
  %memory = getelementptr i8, ptr %block, i64 64
  ret ptr %memory

fail:
  ret ptr null
}

define void @thunder_give_back(ptr %memory) nounwind {
entry:
  %block = getelementptr i8, ptr %memory, i64 -64
  %capacity = load i64, ptr %block
  %is_too_large = icmp sgt i64 %capacity, 67108864
  br i1 %is_too_large, label %release, label %keep

keep:
  %displaced = atomicrmw xchg ptr @spare_block, ptr %block acq_rel
  br label %release

release:
  %unwanted = phi ptr [%block, %entry], [%displaced, %keep]
  call void @free(ptr %unwanted)
  ret void
}

declare ptr @PyBytes_AsString(ptr)
declare i32 @PyErr_CheckSignals()
declare ptr @PyErr_Occurred()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare double @PyFloat_AsDouble(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @aligned_alloc(i64, i64)
declare i32 @aoti_torch_get_data_ptr(ptr, ptr)
declare i32 @aoti_torch_get_dim(ptr, ptr)
declare i32 @aoti_torch_get_dtype(ptr, ptr)
declare i32 @aoti_torch_get_sizes(ptr, ptr)
declare i32 @aoti_torch_get_strides(ptr, ptr)
declare void @free(ptr)
