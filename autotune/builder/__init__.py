"""The builder process, its client and its cache. (`autotune.build` is the public function.)"""
