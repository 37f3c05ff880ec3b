"""What runs on each detection: masks, keypoints and custom branches."""
