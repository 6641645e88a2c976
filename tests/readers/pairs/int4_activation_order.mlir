module @jit_gptq attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<4x320xbf16>, %arg1: tensor<96x320xi4>, %arg2: tensor<96x3xbf16>, %arg3: tensor<320xi32>) -> (tensor<4x96xbf16> {jax.result_info = "result"}) {
    %c = stablehlo.constant dense<0> : tensor<i32>
    %0 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i32>) -> tensor<320xi32>
    %1 = stablehlo.compare LT, %arg3, %0, SIGNED : (tensor<320xi32>, tensor<320xi32>) -> tensor<320xi1>
    %c_0 = stablehlo.constant dense<320> : tensor<i32>
    %2 = stablehlo.broadcast_in_dim %c_0, dims = [] : (tensor<i32>) -> tensor<320xi32>
    %3 = stablehlo.add %arg3, %2 : tensor<320xi32>
    %4 = stablehlo.select %1, %3, %arg3 : tensor<320xi1>, tensor<320xi32>
    %5 = stablehlo.broadcast_in_dim %4, dims = [0] : (tensor<320xi32>) -> tensor<320x1xi32>
    %6 = "stablehlo.gather"(%arg1, %5) <{dimension_numbers = #stablehlo.gather<offset_dims = [0], collapsed_slice_dims = [1], start_index_map = [1], index_vector_dim = 1>, indices_are_sorted = false, slice_sizes = array<i64: 96, 1>}> : (tensor<96x320xi4>, tensor<320x1xi32>) -> tensor<96x320xi4>
    %7 = stablehlo.convert %6 : (tensor<96x320xi4>) -> tensor<96x320xbf16>
    %8 = stablehlo.broadcast_in_dim %arg2, dims = [0, 1] : (tensor<96x3xbf16>) -> tensor<96x3x128xbf16>
    %9 = stablehlo.reshape %8 : (tensor<96x3x128xbf16>) -> tensor<96x384xbf16>
    %10 = stablehlo.slice %9 [0:96, 0:320] : (tensor<96x384xbf16>) -> tensor<96x320xbf16>
    %11 = stablehlo.multiply %7, %10 : tensor<96x320xbf16>
    %c_1 = stablehlo.constant dense<0> : tensor<i32>
    %12 = stablehlo.broadcast_in_dim %c_1, dims = [] : (tensor<i32>) -> tensor<320xi32>
    %13 = stablehlo.compare LT, %arg3, %12, SIGNED : (tensor<320xi32>, tensor<320xi32>) -> tensor<320xi1>
    %c_2 = stablehlo.constant dense<320> : tensor<i32>
    %14 = stablehlo.broadcast_in_dim %c_2, dims = [] : (tensor<i32>) -> tensor<320xi32>
    %15 = stablehlo.add %arg3, %14 : tensor<320xi32>
    %16 = stablehlo.select %13, %15, %arg3 : tensor<320xi1>, tensor<320xi32>
    %17 = stablehlo.broadcast_in_dim %16, dims = [0] : (tensor<320xi32>) -> tensor<320x1xi32>
    %18 = "stablehlo.gather"(%arg0, %17) <{dimension_numbers = #stablehlo.gather<offset_dims = [0], collapsed_slice_dims = [1], start_index_map = [1], index_vector_dim = 1>, indices_are_sorted = false, slice_sizes = array<i64: 4, 1>}> : (tensor<4x320xbf16>, tensor<320x1xi32>) -> tensor<4x320xbf16>
    %19 = stablehlo.transpose %11, dims = [1, 0] : (tensor<96x320xbf16>) -> tensor<320x96xbf16>
    %20 = stablehlo.dot_general %18, %19, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<4x320xbf16>, tensor<320x96xbf16>) -> tensor<4x96xbf16>
    return %20 : tensor<4x96xbf16>
  }
}
