! The Fortran 2018 interface, over c_api.h, which says what each function does. Compile it with your
! program, since a .mod file serves one compiler only.
module lockstep
  use, intrinsic :: iso_c_binding
  implicit none
  private

  public :: lockstep_last_error, lockstep_view
  public :: lockstep_group_world, lockstep_group_from_mpi, lockstep_group_free
  public :: lockstep_group_rank, lockstep_group_size
  public :: lockstep_group_all_reduce, lockstep_group_broadcast, lockstep_group_barrier
  public :: lockstep_reducer_create, lockstep_reducer_free, lockstep_reducer_begin
  public :: lockstep_reducer_add, lockstep_reducer_fail, lockstep_reducer_finish
  public :: lockstep_reducer_mean

  integer(c_int), parameter, public :: lockstep_ok = 0, lockstep_error = 1, lockstep_group_error = 2
  integer(c_int), parameter, public :: lockstep_sum = 1, lockstep_mean = 2
  integer(c_int), parameter, public :: lockstep_min = 3, lockstep_max = 4
  integer(c_int), parameter :: float32 = 1, float64 = 2, int32 = 3, int64 = 4

  type, public :: lockstep_group
    type(c_ptr), private :: handle = c_null_ptr
  end type

  type, public :: lockstep_reducer
    type(c_ptr), private :: handle = c_null_ptr
  end type

  type, bind(c), public :: lockstep_array
    type(c_ptr) :: data = c_null_ptr
    integer(c_int64_t) :: count = 0
    integer(c_int) :: dtype = 0
  end type

  type, public :: lockstep_parameter
    character(len=255) :: name
    type(lockstep_array) :: values
  end type

  type, bind(c) :: c_parameter
    type(c_ptr) :: name
    type(lockstep_array) :: values
  end type

  ! An array's own memory. It must be a contiguous target, so no compiler can pass a copy.
  interface lockstep_view
    module procedure view_float32, view_float64, view_int32, view_int64
  end interface

  interface
    type(c_ptr) function c_last_error() bind(c, name="lockstep_last_error")
      import
    end function
    integer(c_size_t) function c_strlen(text) bind(c, name="strlen")
      import
      type(c_ptr), value :: text
    end function

    integer(c_int) function c_world(group) bind(c, name="lockstep_group_world")
      import
      type(c_ptr), intent(out) :: group
    end function
    integer(c_int) function c_from_mpi(comm, group) bind(c, name="lockstep_group_from_mpi_handle")
      import
      integer(c_int), value :: comm
      type(c_ptr), intent(out) :: group
    end function
    subroutine c_group_free(group) bind(c, name="lockstep_group_free")
      import
      type(c_ptr), value :: group
    end subroutine
    integer(c_int) function c_rank(group, rank) bind(c, name="lockstep_group_rank")
      import
      type(c_ptr), value :: group
      integer(c_int), intent(out) :: rank
    end function
    integer(c_int) function c_size(group, ranks) bind(c, name="lockstep_group_size")
      import
      type(c_ptr), value :: group
      integer(c_int), intent(out) :: ranks
    end function
    integer(c_int) function c_all_reduce(group, array, op) bind(c, name="lockstep_group_all_reduce")
      import
      type(c_ptr), value :: group
      type(lockstep_array), value :: array
      integer(c_int), value :: op
    end function
    integer(c_int) function c_broadcast(group, array, root) bind(c, name="lockstep_group_broadcast")
      import
      type(c_ptr), value :: group
      type(lockstep_array), value :: array
      integer(c_int), value :: root
    end function
    integer(c_int) function c_barrier(group) bind(c, name="lockstep_group_barrier")
      import
      type(c_ptr), value :: group
    end function

    integer(c_int) function c_create(group, parameters, count, bucket_bytes, reducer) &
        bind(c, name="lockstep_reducer_create")
      import
      type(c_ptr), value :: group
      type(c_parameter), intent(in) :: parameters(*)
      integer(c_size_t), value :: count, bucket_bytes
      type(c_ptr), intent(out) :: reducer
    end function
    subroutine c_reducer_free(reducer) bind(c, name="lockstep_reducer_free")
      import
      type(c_ptr), value :: reducer
    end subroutine
    integer(c_int) function c_begin(reducer, samples) bind(c, name="lockstep_reducer_begin")
      import
      type(c_ptr), value :: reducer
      real(c_double), value :: samples
    end function
    integer(c_int) function c_add(reducer, name, gradient) bind(c, name="lockstep_reducer_add")
      import
      type(c_ptr), value :: reducer
      character(kind=c_char), intent(in) :: name(*)
      type(lockstep_array), value :: gradient
    end function
    integer(c_int) function c_fail(reducer, reason) bind(c, name="lockstep_reducer_fail")
      import
      type(c_ptr), value :: reducer
      character(kind=c_char), intent(in) :: reason(*)
    end function
    integer(c_int) function c_finish(reducer) bind(c, name="lockstep_reducer_finish")
      import
      type(c_ptr), value :: reducer
    end function
    integer(c_int) function c_mean(reducer, name, mean, used) bind(c, name="lockstep_reducer_mean")
      import
      type(c_ptr), value :: reducer
      character(kind=c_char), intent(in) :: name(*)
      type(lockstep_array), value :: mean
      integer(c_int), intent(inout) :: used
    end function
  end interface

contains

  function lockstep_last_error() result(text)
    character(len=:), allocatable :: text
    character(kind=c_char), pointer :: characters(:)
    call c_f_pointer(c_last_error(), characters, [c_strlen(c_last_error())])
    allocate (character(len=size(characters)) :: text)
    text = transfer(characters, text)
  end function

  type(lockstep_array) function view_of(values, dtype) result(view)
    type(*), target :: values(..)
    integer(c_int), intent(in) :: dtype
    view = lockstep_array(c_null_ptr, size(values, kind=c_int64_t), dtype)
    if (view%count > 0) view%data = c_loc(values)
  end function

  type(lockstep_array) function view_float32(values)
    real(c_float), pointer, contiguous, intent(in) :: values(..)
    view_float32 = view_of(values, float32)
  end function

  type(lockstep_array) function view_float64(values)
    real(c_double), pointer, contiguous, intent(in) :: values(..)
    view_float64 = view_of(values, float64)
  end function

  type(lockstep_array) function view_int32(values)
    integer(c_int32_t), pointer, contiguous, intent(in) :: values(..)
    view_int32 = view_of(values, int32)
  end function

  type(lockstep_array) function view_int64(values)
    integer(c_int64_t), pointer, contiguous, intent(in) :: values(..)
    view_int64 = view_of(values, int64)
  end function

  integer function lockstep_group_world(group) result(status)
    type(lockstep_group), intent(out) :: group
    status = c_world(group%handle)
  end function

  ! With mpi_f08, pass communicator%mpi_val.
  integer function lockstep_group_from_mpi(communicator, group) result(status)
    integer, intent(in) :: communicator
    type(lockstep_group), intent(out) :: group
    status = c_from_mpi(int(communicator, c_int), group%handle)
  end function

  subroutine lockstep_group_free(group)
    type(lockstep_group), intent(inout) :: group
    call c_group_free(group%handle)
    group%handle = c_null_ptr
  end subroutine

  integer function lockstep_group_rank(group, rank) result(status)
    type(lockstep_group), intent(in) :: group
    integer(c_int), intent(out) :: rank
    status = c_rank(group%handle, rank)
  end function

  integer function lockstep_group_size(group, ranks) result(status)
    type(lockstep_group), intent(in) :: group
    integer(c_int), intent(out) :: ranks
    status = c_size(group%handle, ranks)
  end function

  integer function lockstep_group_all_reduce(group, array, op) result(status)
    type(lockstep_group), intent(in) :: group
    type(lockstep_array), intent(in) :: array
    integer(c_int), intent(in) :: op
    status = c_all_reduce(group%handle, array, op)
  end function

  integer function lockstep_group_broadcast(group, array, root) result(status)
    type(lockstep_group), intent(in) :: group
    type(lockstep_array), intent(in) :: array
    integer, intent(in) :: root
    status = c_broadcast(group%handle, array, int(root, c_int))
  end function

  integer function lockstep_group_barrier(group) result(status)
    type(lockstep_group), intent(in) :: group
    status = c_barrier(group%handle)
  end function

  integer function lockstep_reducer_create(group, parameters, reducer, bucket_bytes) result(status)
    type(lockstep_group), intent(in) :: group
    type(lockstep_parameter), intent(in) :: parameters(:)
    type(lockstep_reducer), intent(out) :: reducer
    integer, intent(in), optional :: bucket_bytes
    character(len=len(parameters%name) + 1, kind=c_char), allocatable, target :: names(:)
    type(c_parameter), allocatable :: list(:)
    integer(c_size_t) :: bytes
    integer :: i
    allocate (names(size(parameters)), list(size(parameters)))
    do i = 1, size(parameters)
      names(i) = trim(parameters(i)%name)//c_null_char
      list(i) = c_parameter(c_loc(names(i)(1:1)), parameters(i)%values)
    end do
    bytes = 0
    if (present(bucket_bytes)) bytes = bucket_bytes
    status = c_create(group%handle, list, size(list, kind=c_size_t), bytes, reducer%handle)
  end function

  subroutine lockstep_reducer_free(reducer)
    type(lockstep_reducer), intent(inout) :: reducer
    call c_reducer_free(reducer%handle)
    reducer%handle = c_null_ptr
  end subroutine

  integer function lockstep_reducer_begin(reducer, samples) result(status)
    type(lockstep_reducer), intent(in) :: reducer
    real(c_double), intent(in) :: samples
    status = c_begin(reducer%handle, samples)
  end function

  integer function lockstep_reducer_add(reducer, name, gradient) result(status)
    type(lockstep_reducer), intent(in) :: reducer
    character(len=*), intent(in) :: name
    type(lockstep_array), intent(in) :: gradient
    status = c_add(reducer%handle, trim(name)//c_null_char, gradient)
  end function

  integer function lockstep_reducer_fail(reducer, reason) result(status)
    type(lockstep_reducer), intent(in) :: reducer
    character(len=*), intent(in) :: reason
    status = c_fail(reducer%handle, trim(reason)//c_null_char)
  end function

  integer function lockstep_reducer_finish(reducer) result(status)
    type(lockstep_reducer), intent(in) :: reducer
    status = c_finish(reducer%handle)
  end function

  integer function lockstep_reducer_mean(reducer, name, mean, used) result(status)
    type(lockstep_reducer), intent(in) :: reducer
    character(len=*), intent(in) :: name
    type(lockstep_array), intent(in) :: mean
    logical, intent(out), optional :: used
    integer(c_int) :: flag
    flag = 0
    status = c_mean(reducer%handle, trim(name)//c_null_char, mean, flag)
    if (present(used)) used = flag /= 0
  end function

end module
