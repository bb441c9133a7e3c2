"""Image files and transforms, on OpenCV and Pillow."""

from batchflow_lite.errors import import_extra

import_extra("cv2", "images")
import_extra("PIL", "images")
